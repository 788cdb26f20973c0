// Kernels that update single elements at the places that an index gives.
#pragma once

#include <span>

#include "ops/kernels/kernel.h"

namespace tensord::ops {

// In order, element i of `source` goes to element positions[i] of `out`. So it is on each of
// several lines, of which no two share an element of `out`. Strides are in bytes.
struct Scatter {
  std::byte* out;
  std::int64_t out_stride;
  const std::byte* source;
  std::int64_t source_stride;
  std::span<const std::int64_t> positions;
  const Parameters* parameters;
  std::int64_t lines;
  std::int64_t out_line_stride;
  std::int64_t source_line_stride;

  void skip_lines(std::int64_t count) noexcept {
    out += count * out_line_stride;
    source += count * source_line_stride;
    lines -= count;
  }
};

using ScatterKernel = void (*)(const Scatter&) noexcept;

// For kCopy, kAdd and kAddScaled, with the results of the other kernels of those formulas.
ScatterKernel find_scatter_kernel(Formula formula, DType dtype);

}  // namespace tensord::ops
