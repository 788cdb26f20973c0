find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
include(GoogleTest)

add_library(tensord_test_support STATIC support/expect.cc)
target_link_libraries(tensord_test_support PUBLIC tensord_test_processes GTest::gmock GTest::gtest_main)
# Tests compare with plain literals, and gain nothing from the time that optimising them takes.
target_compile_options(tensord_test_support PUBLIC -Wno-sign-compare -O1)
if(TENSORD_SANITIZE)
  # It is several times longer here. Only the unit tests compute enough to need it.
  target_compile_options(tensord_test_support INTERFACE $<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:NAME>,unit_tests>>:-O0>)
endif()

# These see no GPU, even where there is one.
function(tensord_add_tests target)
  add_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE tensord_test_support)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)
endfunction()

# Through the public interface alone.
tensord_add_tests(client_tests
  cli/tensorctl_test.cc client/bundle_test.cc client/channel_test.cc client/crash_test.cc client/lock_test.cc
  client/store_test.cc client/tensor_test.cc formats/files_test.cc server/container_test.cc
  server/crash_point_test.cc server/daemon_test.cc server/damage_test.cc server/memory_test.cc
  support/crash_hook.cc)
target_link_libraries(client_tests PRIVATE nlohmann_json::nlohmann_json SQLite::SQLite3)
add_dependencies(client_tests crash_hook tensorctl make_checkpoint update_weights)

tensord_add_tests(unit_tests
  compat/stored_formats_test.cc core/core_test.cc ops/arrays.cc ops/ops_test.cc ops/reference.cc
  server/budget_test.cc server/store_threads_test.cc)
target_link_libraries(unit_tests PRIVATE tensord_core tensord_server hwy::hwy rapidcheck)
target_compile_options(unit_tests PRIVATE -ffp-contract=off)

tensord_add_tests(protocol_tests
  ../client/rpc/grpc_connection.cc ../client/rpc/wire.cc client/transport_test.cc grpc/fuzz_test.cc
  grpc/limits_test.cc grpc/stock_client_test.cc)
target_link_libraries(protocol_tests PRIVATE tensord_core tensord_shm tensord_proto PkgConfig::nghttp2)

add_subdirectory(chaos)
add_subdirectory(shm)

if(NOT TENSORD_SANITIZE)
  add_test(NAME Fuzz.Parsers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/formats/fuzz/run.sh ${PROJECT_BINARY_DIR}/fuzz)
  set_tests_properties(Fuzz.Parsers PROPERTIES TIMEOUT 900)
  add_test(NAME Install.ServesFindPackageAndPkgConfig COMMAND
    ${CMAKE_CURRENT_SOURCE_DIR}/deploy/install_test.sh ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR} ${CMAKE_CXX_COMPILER})
endif()

add_subdirectory(cuda)
if(TENSORD_BUILD_PYTHON)
  add_subdirectory(python)
  include(DaemonSuites.cmake)
endif()
