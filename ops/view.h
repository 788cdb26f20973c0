#pragma once

#include <cstddef>
#include <utility>

#include "core/layout.h"

namespace tensord::ops {

class Accelerator;

// Elements in memory that someone else owns. Strides count elements and may be zero or negative.
// `data` is the element at index 0, and is aligned for its dtype.
struct View {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;
  const Accelerator* accelerator = nullptr;  // Whose memory it is, if not the host's.
};

inline View view_of(std::byte* storage, const Layout& layout,
                    const Accelerator* accelerator = nullptr) {
  // An empty view may start beyond its storage.
  const std::int64_t offset = numel(layout.shape) == 0 ? 0 : layout.offset;
  return {storage + offset * static_cast<std::int64_t>(element_size(layout.dtype)), layout.dtype,
          layout.shape, layout.strides, accelerator};
}

// From the lowest byte to beyond the highest. The view must not be empty.
std::pair<std::intptr_t, std::intptr_t> address_range(const View& view);

bool same_elements(const View& a, const View& b);

// Whether the address ranges of the two intersect. Interleaved views do, without sharing a byte.
bool may_overlap(const View& a, const View& b);

// Whether some element has two indices. Exact, also for unusual strides.
bool repeats_elements(const View& view);

}  // namespace tensord::ops
