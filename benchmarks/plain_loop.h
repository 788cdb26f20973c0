#pragma once

#include <cstddef>

namespace tensord::bench {

// a += b, as the compiler vectorises it for this very CPU.
void plain_add(float* __restrict a, const float* __restrict b, std::size_t count);

}  // namespace tensord::bench
