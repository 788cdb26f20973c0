find_package(Eigen3 3.4 CONFIG REQUIRED)
tensord_add_tests(eigen_tests eigen_test.cc)
target_link_libraries(eigen_tests PRIVATE Eigen3::Eigen)

# libtorch comes with the Python environment.
if(TENSORD_BUILD_PYTHON)
  add_subdirectory(${PROJECT_SOURCE_DIR}/examples/libtorch example)
  target_compile_options(serve_module PRIVATE -O0)
  tensord_add_tests(libtorch_tests torch_test.cc)
  target_link_libraries(libtorch_tests PRIVATE libtorch)
  add_executable(libtorch_on_device libtorch_on_device.cc)
  target_compile_options(libtorch_on_device PRIVATE -O0)
  target_link_libraries(libtorch_on_device PRIVATE tensord::client libtorch)
endif()
