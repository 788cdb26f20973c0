add_library(tensord_ops STATIC
  arithmetic.cc assign.cc call.cc compare.cc fit.cc footprint.cc index.cc kernels/comparison_kernels.cc
  kernels/complex_kernels.cc kernels/convert.cc kernels/float_kernels.cc kernels/integer_kernels.cc
  kernels/scatter_kernels.cc kernels/strided_kernels.cc kernels/vector_convert.cc
  loop/bulk_copy.cc loop/indexed_loop.cc loop/loop_nest.cc loop/strided_loop.cc loop/summed_copy.cc
  loop/thread_pool.cc loop/tile_copy.cc loop/tile_plan.cc promotion.cc table.cc transfer.cc view.cc)
target_link_libraries(tensord_ops PUBLIC tensord_os PRIVATE hwy::hwy)
# Products and sums round separately unless a kernel asks for a fused multiply-add.
target_compile_options(tensord_ops PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno)
# A short loop that crosses a cache line can run at half speed.
target_compile_options(tensord_ops PRIVATE -falign-loops=64)
# On x86 that leaves AVX-512, AVX2 and plain code. SSE4 has no float16, and few machines end there.
set(disabled "HWY_SSSE3|HWY_SSE4")
if(hwy_VERSION VERSION_GREATER_EQUAL 1.0.5)
  string(APPEND disabled "|HWY_SSE2|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR")
endif()
target_compile_definitions(tensord_ops PUBLIC "HWY_DISABLED_TARGETS=(${disabled})")
