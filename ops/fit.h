// Refusing values that a dtype would turn into others.
#pragma once

#include "ops/ops.h"

namespace tensord::ops {

// Whether every element is from `least` to `most` once it is converted to `dtype`, which is
// float32, float64 or an unsigned integer.
bool all_within(const View& view, DType dtype, const Scalar& least, const Scalar& most);

// check_fits() for a term or a factor. Unsigned arithmetic wraps, so adding -1 takes 1 away, and
// only the magnitude must fit.
void check_magnitude_fits(const Scalar& number, DType dtype);

// Refuses an array with an element that has no counterpart in an integer dtype: a float that is NaN
// or out of its range. It reads the array only for such a pair of dtypes.
void check_floats_fit(const View& source, DType dtype);

// uint64 beside a signed dtype promotes to int64, the one promotion that cannot hold every integer
// of its operands. Refuses an operand with such an element.
void check_promotes(const Operand& operand, DType promoted);

// Converts contiguous elements in host memory, and refuses those that check_all_stay() does. The
// dtypes must differ.
void convert_faithfully(std::byte* to, DType dtype, std::span<const std::byte> from, DType source);

}  // namespace tensord::ops
