find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
include(GoogleTest)

add_library(tensord_test_support STATIC support/expect.cc)
target_link_libraries(tensord_test_support PUBLIC tensord_test_processes GTest::gmock GTest::gtest_main)
target_compile_options(tensord_test_support PUBLIC -Wno-sign-compare)  # Tests compare with plain literals.

# The tests of SUBJECT_tests are SUBJECT.Suite.Name to ctest. They see no GPU, even where there is one.
function(tensord_add_tests target)
  add_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE tensord_test_support)
  target_compile_options(${target} PRIVATE -O0)  # Most would take longer to optimise than to run.
  string(REGEX REPLACE "_tests$" "." prefix ${target})
  gtest_discover_tests(${target} TEST_PREFIX ${prefix} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    NO_PRETTY_VALUES PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)
endfunction()

# These four go through the public interface alone.
tensord_add_tests(client_tests
  client/atomic_test.cc client/broadcast_test.cc client/bundle_test.cc client/channel_test.cc
  client/crash_test.cc client/elements_test.cc client/free_form_test.cc client/latest_test.cc
  client/lock_test.cc client/readiness_test.cc client/store_test.cc client/table_test.cc client/tensor_test.cc client/versions_test.cc)

tensord_add_tests(formats_tests formats/files_test.cc)

tensord_add_tests(cli_tests cli/tensorctl_test.cc)
target_link_libraries(cli_tests PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(cli_tests tensorctl make_checkpoint update_weights)

tensord_add_tests(daemon_tests
  server/container_test.cc server/crash_point_test.cc server/daemon_test.cc server/damage_test.cc
  server/disk_crash_test.cc server/memory_test.cc support/crash_hook.cc)
target_link_libraries(daemon_tests PRIVATE PkgConfig::sqlite)
add_dependencies(daemon_tests crash_hook)

tensord_add_tests(core_tests core/core_test.cc)
target_link_libraries(core_tests PRIVATE tensord_core)
target_compile_options(core_tests PRIVATE -O1)

tensord_add_tests(proto_tests client/lite_messages_test.cc)
target_link_libraries(proto_tests PRIVATE tensord_core tensord_os tensord_proto_lite protobuf::libprotobuf)
target_compile_definitions(proto_tests PRIVATE
  TENSORD_DESCRIPTORS="${PROJECT_BINARY_DIR}/proto/tensord_proto_lite/descriptors")

tensord_add_tests(ops_tests ops/arrays.cc ops/ops_test.cc ops/reference.cc)
target_link_libraries(ops_tests PRIVATE tensord_core tensord_ops hwy::hwy rapidcheck)
target_compile_options(ops_tests PRIVATE -O1 -ffp-contract=off)  # The reference computes a lot.

tensord_add_tests(server_tests compat/stored_formats_test.cc server/budget_test.cc server/fd_store_test.cc
  server/store_threads_test.cc server/warm_pool_test.cc)
target_link_libraries(server_tests PRIVATE tensord_core tensord_server)

tensord_add_tests(grpc_tests
  ../client/rpc/grpc_connection.cc ../client/rpc/wire.cc client/transport_test.cc grpc/fuzz_test.cc
  grpc/limits_test.cc grpc/stock_client_test.cc)
target_link_libraries(grpc_tests PRIVATE tensord_core tensord_shm tensord_proto PkgConfig::nghttp2)

add_subdirectory(chaos)
add_subdirectory(interop)
add_subdirectory(shm)

# What the tsan preset builds.
add_custom_target(threaded_tests)
add_dependencies(threaded_tests client_tests daemon_tests ops_tests server_tests)
if(TARGET shm_tests)
  add_dependencies(threaded_tests shm_tests)
endif()

if(NOT TENSORD_SANITIZE)
  add_test(NAME formats.fuzz COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/formats/fuzz/run.sh ${PROJECT_BINARY_DIR}/fuzz)
  set_tests_properties(formats.fuzz PROPERTIES TIMEOUT 900)
  add_test(NAME deploy.install COMMAND
    ${CMAKE_CURRENT_SOURCE_DIR}/deploy/install_test.sh ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR} ${CMAKE_CXX_COMPILER})
endif()

add_subdirectory(cuda)
if(TENSORD_BUILD_PYTHON)
  add_subdirectory(python)
  include(DaemonSuites.cmake)
endif()
