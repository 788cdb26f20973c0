// Which bytes a write may change.
#pragma once

#include <functional>
#include <span>

#include "ops/view.h"

namespace tensord::ops {

// Those of a view in host memory or, for an index op, of the slices at some positions.
struct Footprint {
  static constexpr std::int64_t kFirst = 0;

  View view;  // The slice at position 0.
  std::span<const std::int64_t> positions{&kFirst, 1};
  std::int64_t byte_stride = 0;  // From one position to the next.
};

// Visits runs of bytes that together are the footprint. They may repeat. Elements with at most
// `gap_bytes` between them may come as one run, which then has those bytes too.
void for_each_run(const Footprint& footprint, std::int64_t gap_bytes,
                  const std::function<void(std::span<std::byte>)>& visit);

}  // namespace tensord::ops
