find_package(Eigen3 3.4 CONFIG REQUIRED)
tensord_add_tests(eigen_tests eigen_test.cc)
target_link_libraries(eigen_tests PRIVATE Eigen3::Eigen)

# libtorch comes with the Python environment.
if(TENSORD_BUILD_PYTHON)
  add_subdirectory(${PROJECT_SOURCE_DIR}/examples/libtorch example)
  target_compile_options(serve_module PRIVATE -O0)
  tensord_add_tests(libtorch_tests torch_test.cc)
  target_link_libraries(libtorch_tests PRIVATE libtorch)
endif()
