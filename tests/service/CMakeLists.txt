# The daemon as operators and other languages meet it. Its clients here are grpcio and tensorctl.
find_program(TENSORD_GRPC_PYTHON_PLUGIN grpc_python_plugin REQUIRED)
set(proto ${PROJECT_SOURCE_DIR}/proto/tensord/v1/tensord.proto)
cmake_path(GET proto PARENT_PATH proto_folder)
add_custom_command(
  OUTPUT tensord_pb2.py tensord_pb2_grpc.py
  COMMAND ${TENSORD_PROTOC} -I${proto_folder} --python_out=. --grpc_out=.
    --plugin=protoc-gen-grpc=${TENSORD_GRPC_PYTHON_PLUGIN} tensord.proto
  DEPENDS ${proto}
  VERBATIM)
add_custom_target(python_stubs ALL DEPENDS tensord_pb2.py tensord_pb2_grpc.py)

set(environment
  PYTHONPATH=${PROJECT_BINARY_DIR}/python:${CMAKE_CURRENT_BINARY_DIR}
  PYTHONDONTWRITEBYTECODE=1
  CUDA_VISIBLE_DEVICES=-1
  TENSORD_TEST_BUILD=${PROJECT_BINARY_DIR}
  TENSORD_TEST_TOOLS=${TENSORD_TEST_TOOLS})

# Suites that need a program from scripts/tools-env are apart, so that ctest can report the skip.
foreach(suite access buf compose configuration distributed examples gpu grpcurl kubernetes locks
    observability package pull systemd values)
  add_test(NAME Service.${suite} COMMAND ${Python_EXECUTABLE} -m pytest -q tests/service/test_${suite}.py
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(Service.${suite} PROPERTIES
    ENVIRONMENT "${environment}" TIMEOUT 900 SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in ")
endforeach()
