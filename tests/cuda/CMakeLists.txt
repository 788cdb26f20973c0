if(NOT TENSORD_HAS_CUDA)
  add_test(NAME Cuda.NeedsTheToolkit COMMAND sh -c "echo 'This build has no CUDA'; exit 77")
  set_tests_properties(Cuda.NeedsTheToolkit PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

set(simulated_folder ${PROJECT_BINARY_DIR}/simulated)
add_library(simulated_cuda SHARED simulated/driver.cc simulated/kernels.cc simulated/memory.cc simulated/streams.cc)
set_target_properties(simulated_cuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${simulated_folder})
target_include_directories(simulated_cuda PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
# From CUDA 13 on, <cuda/std/...> is in a folder of its own.
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl_folders)
target_include_directories(simulated_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${cccl_folders})
target_compile_options(simulated_cuda PRIVATE -O1 -ffp-contract=off -fno-strict-aliasing)
# Like the driver, it shares no C++ runtime with its program: the wheel's daemon has its own.
target_link_options(simulated_cuda PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/simulated/exports.map LINKER:--no-undefined)

add_executable(cuda_tests
  access_test.cc caller.cc capture_test.cc failure_test.cc fixture.cc kernel_test.cc ordering_test.cc pinning_test.cc
  sharing_test.cc stock_client_test.cc waiting_test.cc)
target_include_directories(cuda_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(cuda_tests PRIVATE TENSORD_CUDA_STUB="${CUDA_cuda_driver_LIBRARY}")
# Not tensord_os: with a copy of Interrupter in the program, the library would never ask ours.
target_link_libraries(cuda_tests PRIVATE tensord_test_support tensord_core tensord_proto ${CMAKE_DL_LIBS})
target_compile_options(cuda_tests PRIVATE -O0)
add_dependencies(cuda_tests simulated_cuda tensorctl)

# One suite, on both drivers. Without a GPU, the second reports a skip.
set(simulated LD_LIBRARY_PATH=${simulated_folder})
gtest_discover_tests(cuda_tests TEST_PREFIX Cuda.simulated. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  NO_PRETTY_VALUES PROPERTIES ENVIRONMENT ${simulated})
add_test(NAME Cuda.hardware COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/hardware_test.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
set_tests_properties(Cuda.hardware PROPERTIES SKIP_RETURN_CODE 77)

if(TENSORD_BUILD_PYTHON)
  add_test(NAME Cuda.simulated.Python COMMAND ${Python_EXECUTABLE} -m pytest -q tests/cuda/python
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(Cuda.simulated.Python PROPERTIES
    ENVIRONMENT "${simulated};PYTHONPATH=${PROJECT_BINARY_DIR}/python;PYTHONDONTWRITEBYTECODE=1")
  add_test(NAME Cuda.simulated.PackRunsInABareChroot COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/pack_test.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(Cuda.simulated.PackRunsInABareChroot PROPERTIES SKIP_RETURN_CODE 77)
  add_test(NAME Cuda.simulated.PackReportsTruly COMMAND ${Python_EXECUTABLE} -m pytest -q tests/cuda/test_run_pack.py
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(Cuda.simulated.PackReportsTruly PROPERTIES
    ENVIRONMENT "TENSORD_TEST_BUILD=${PROJECT_BINARY_DIR};PYTHONDONTWRITEBYTECODE=1")
endif()
