# This folder also builds by itself, against an installed tensord and the libtorch in PyTorch's wheel:
#
#   cmake -S examples/libtorch -B build/libtorch && cmake --build build/libtorch
#   python examples/libtorch/train.py build/libtorch/serve_module
cmake_minimum_required(VERSION 3.25)
if(NOT TARGET tensord::client)
  project(serve_module LANGUAGES CXX)
endif()
find_package(Python REQUIRED COMPONENTS Interpreter)

function(find_python_package name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations)"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${name}_folder ${folder} PARENT_SCOPE)
endfunction()

if(NOT TARGET tensord::client)
  find_python_package(tensord)
  find_package(tensord REQUIRED HINTS ${tensord_folder})
endif()

# Not find_package(Torch), which for the usual wheel needs the CUDA Toolkit.
find_python_package(torch)
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE
  ${torch_folder}/include ${torch_folder}/include/torch/csrc/api/include)
target_link_libraries(libtorch INTERFACE ${torch_folder}/lib/libtorch_cpu.so ${torch_folder}/lib/libc10.so)

add_executable(serve_module serve_module.cc)
target_link_libraries(serve_module PRIVATE tensord::client libtorch)
