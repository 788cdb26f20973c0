add_library(tensord_ops STATIC
  arithmetic.cc assign.cc bulk_copy.cc call.cc complex_kernels.cc convert.cc driver.cc float_kernels.cc
  index.cc integer_kernels.cc loop_nest.cc promotion.cc thread_pool.cc tile_copy.cc tile_plan.cc
  transfer.cc vector_convert.cc view.cc)
target_link_libraries(tensord_ops PUBLIC tensord_core PRIVATE hwy::hwy)
# Products and sums round separately unless a kernel asks for a fused multiply-add.
target_compile_options(tensord_ops PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno)
# On x86 that leaves AVX-512, AVX2 and plain code. SSE4 has no float16, and few machines end there.
target_compile_definitions(tensord_ops PUBLIC "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")
