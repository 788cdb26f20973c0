add_library(tensord_test_processes STATIC daemon.cc process.cc)
target_include_directories(tensord_test_processes PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tensord_test_processes PUBLIC tensord::client)

add_library(crash_hook MODULE crash_hook.cc)
