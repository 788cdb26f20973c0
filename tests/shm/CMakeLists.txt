if(NOT TENSORD_SANITIZE)
  add_subdirectory(models)
endif()
