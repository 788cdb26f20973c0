// Random arrays in private memory, for property tests.
#pragma once

#include <tensord/scalar.h>

#include <random>
#include <vector>

#include "ops/view.h"

namespace tensord::test {

using Random = std::mt19937_64;

// From `low` to `high`, both included.
std::int64_t pick(Random& random, std::int64_t low, std::int64_t high);

// Mostly small, and sometimes long enough to cross blocks and tiles.
Shape random_shape(Random& random);

// One that broadcasts to `shape`.
Shape random_operand_shape(Random& random, Dims shape);

enum class Values {
  kTame,  // Finite, not zero, and of moderate size.
  kAny,   // Also zeros, extremes, infinities and NaN.
};

Scalar random_value(Random& random, DType dtype, Values values);

// Its dimensions are in random order in memory, with random gaps and directions.
class Array {
 public:
  Array(Random& random, Shape shape, DType dtype, Values values);

  ops::View view() { return {memory_.data() + byte_offset_, dtype_, shape_, strides_}; }

  // With the gaps.
  const std::vector<std::byte>& memory() const { return memory_; }

 private:
  DType dtype_;
  Shape shape_;
  Strides strides_;
  std::int64_t byte_offset_ = 0;
  std::vector<std::byte> memory_;
};

}  // namespace tensord::test
