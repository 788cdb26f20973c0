tensord_add_tests(shm_tests lock_set_test.cc undo_log_test.cc)
target_link_libraries(shm_tests PRIVATE tensord_core tensord_shm)

if(NOT TENSORD_SANITIZE)
  add_subdirectory(models)
endif()
