add_library(tensord_cuda STATIC lookup.cc stream.cc)
target_link_libraries(tensord_cuda PUBLIC tensord_ops)
if(NOT TENSORD_HAS_CUDA)
  target_sources(tensord_cuda PRIVATE no_cuda.cc)
  return()
endif()

# Nothing of CUDA is linked: the driver is loaded on first use, and is handed this fatbin. The code for
# each GPU is made from one PTX, which newer ones compile for themselves.
add_custom_command(
  OUTPUT kernels.fatbin
  COMMAND ${TENSORD_NVCC} "--generate-code=arch=compute_75,code=[${TENSORD_CUDA_GPUS},compute_75]"
    --expt-relaxed-constexpr --fmad=false --threads=0 $<$<BOOL:${TENSORD_WERROR}>:--Werror=all-warnings>
    -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
    -MD -MF kernels.d -o ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu
  DEPENDS kernels.cu
  DEPFILE kernels.d
  COMMAND_EXPAND_LISTS VERBATIM)
set_source_files_properties(fatbin.S PROPERTIES
  OBJECT_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin
  COMPILE_OPTIONS -Wa,-I${CMAKE_CURRENT_BINARY_DIR})

target_sources(tensord_cuda PRIVATE backlog.cc context.cc discards.cc driver.cc fatbin.S gpu.cc launcher.cc memory.cc
  registration.cc staging.cc)
target_include_directories(tensord_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(tensord_cuda PRIVATE ${CMAKE_DL_LIBS})
