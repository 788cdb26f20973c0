# The daemon as operators and other languages meet it. Its clients here are grpcio and tensorctl.
find_program(TENSORD_GRPC_PYTHON_PLUGIN grpc_python_plugin REQUIRED)
set(proto ${PROJECT_SOURCE_DIR}/proto/tensord/v1/tensord.proto)
cmake_path(GET proto PARENT_PATH proto_folder)
set(stubs ${CMAKE_CURRENT_BINARY_DIR}/stubs)
file(MAKE_DIRECTORY ${stubs})
add_custom_command(
  OUTPUT ${stubs}/tensord_pb2.py ${stubs}/tensord_pb2_grpc.py
  COMMAND ${TENSORD_PROTOC} -I${proto_folder} --python_out=. --grpc_out=.
    --plugin=protoc-gen-grpc=${TENSORD_GRPC_PYTHON_PLUGIN} tensord.proto
  DEPENDS ${proto}
  WORKING_DIRECTORY ${stubs}
  VERBATIM)
add_custom_target(python_stubs ALL DEPENDS ${stubs}/tensord_pb2.py)

set(environment
  PYTHONPATH=${PROJECT_BINARY_DIR}/python:${stubs}:${CMAKE_CURRENT_SOURCE_DIR}/support
  CUDA_VISIBLE_DEVICES=-1
  TENSORD_TEST_BUILD=${PROJECT_BINARY_DIR}
  TENSORD_TEST_TOOLS=${TENSORD_TEST_TOOLS})

# Suites that need a program from scripts/tools-env are apart, so that ctest can report the skip.
file(GLOB suites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  cli/test_*.py compat/test_*.py deploy/test_*.py docs/test_*.py grpc/test_*.py interop/test_*.py
  machines/test_*.py server/test_*.py)
foreach(file ${suites})
  string(REGEX REPLACE "/test_(.*)\\.py$" ".\\1" name ${file})
  add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest -q -p daemon_fixtures ${CMAKE_CURRENT_SOURCE_DIR}/${file}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${environment}" TIMEOUT 900 SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in ")
endforeach()
