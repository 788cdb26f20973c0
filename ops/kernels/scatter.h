// Kernels that update single elements at the places that an index gives.
#pragma once

#include <span>

#include "ops/kernels/kernel.h"

namespace tensord::ops {

// In order, element i of `source` goes to element positions[i] of `out`. Strides are in bytes.
struct Scatter {
  std::byte* out;
  std::int64_t out_stride;
  const std::byte* source;
  std::int64_t source_stride;
  std::span<const std::int64_t> positions;
  const Parameters* parameters;
};

using ScatterKernel = void (*)(const Scatter&) noexcept;

// For kCopy, kAdd and kAddScaled, with the results of the other kernels of those formulas.
ScatterKernel find_scatter_kernel(Formula formula, DType dtype);

}  // namespace tensord::ops
