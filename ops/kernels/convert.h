// Converting runs of elements between dtypes.
#pragma once

#include <tensord/dtype.h>

#include <cstddef>

namespace tensord::ops {

// Converts as cast() does. The two ranges must be apart.
using Converter = void (*)(void* to, const void* from, std::size_t count) noexcept;

// Null if the dtypes are the same.
Converter find_converter(DType to, DType from);

// The pairs that have vector code of their own, or null: part of find_converter().
Converter find_vector_converter(DType to, DType from);

}  // namespace tensord::ops
