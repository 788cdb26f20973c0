// Converting runs of elements between dtypes.
#pragma once

#include <tensord/dtype.h>

#include <cstddef>

#include "core/cast.h"

namespace tensord::ops {

// Converts as cast() does. The two ranges must be apart.
using Converter = void (*)(void* to, const void* from, std::size_t count) noexcept;

// Null if the dtypes are the same.
Converter find_converter(DType to, DType from);

// The pairs that have vector code of their own, or null: part of find_converter().
Converter find_vector_converter(DType to, DType from);

// Whether every value is from `least` to `most`, which NaN is not.
using RangeTest = bool (*)(const void* values, std::size_t count, const Element& least,
                           const Element& most) noexcept;

// For float32, float64 and the unsigned integers.
RangeTest find_range_test(DType dtype);

}  // namespace tensord::ops
