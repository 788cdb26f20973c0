// Comparing elements of one dtype, in host memory.
#pragma once

#include "core/dtypes.h"
#include "ops/ops.h"

namespace tensord::ops {

enum class Relation { kEqual, kUnequal, kLess, kLessOrEqual, kGreater, kGreaterOrEqual };

constexpr bool is_comparable(DType dtype) {
  return !is_opaque(dtype) && !is_float8(dtype) && dtype != DType::kComplex64 &&
         dtype != DType::kComplex128;
}

// Writes to `out`, in row-major order, whether each element of `a` is in that relation to `b`. The
// dtype of `a` must be comparable. `b` is a number, which is converted to it, or a view of that
// dtype which broadcasts to `a`.
void compare(Relation relation, const View& a, const Operand& b, std::byte* out);

}  // namespace tensord::ops
