#include "benchmarks/plain_loop.h"

namespace tensord::bench {

#ifdef __x86_64__
[[gnu::target_clones("avx512f", "avx2", "default")]]
#endif
static void
add_loop(float* __restrict a, const float* __restrict b, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) a[i] += b[i];
}

void plain_add(float* __restrict a, const float* __restrict b, std::size_t count) {
  add_loop(a, b, count);
}

}  // namespace tensord::bench
