// The order in which an op visits its elements.
#pragma once

#include <array>
#include <span>

#include "ops/kernels/elementwise.h"

namespace tensord::ops {

// The output, then the inputs.
inline constexpr std::size_t kMaxStreams = 1 + kMaxInputs;

struct Loop {
  std::int64_t size;
  std::array<std::int64_t, kMaxStreams> strides;  // In bytes.
};

// Loops from the innermost outwards, at least two. They follow the output through memory, with
// neighbours merged wherever every stream allows it. The first two span a tile: columns, then rows.
struct LoopNest {
  // Dimensions along which the output repeats are dropped.
  explicit LoopNest(const Elementwise& work);

  // Where that stream is, in bytes, after so many turns of loop `from` and those outside it.
  std::int64_t offset(std::size_t stream, std::size_t from, std::int64_t turns) const {
    std::int64_t bytes = 0;
    for (std::size_t i = from; turns != 0; turns /= loops[i++].size)
      bytes += turns % loops[i].size * loops[i].strides[stream];
    return bytes;
  }

  std::array<Loop, kMaxRank + 1> loops;  // One more for the parts of complex numbers.
  std::size_t depth = 0;
  // Some input runs across the output. The rows are then the loop along which that input is dense.
  bool transposed = false;
};

}  // namespace tensord::ops
