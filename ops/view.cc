#include "ops/view.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

namespace tensord::ops {
namespace {

using StrideAndSize = std::pair<std::int64_t, std::int64_t>;

// Marks every offset, and reports whether one was marked already.
bool marks_twice(std::span<const StrideAndSize> dims, std::int64_t offset,
                 std::vector<bool>& seen) {
  if (dims.empty()) {
    const bool marked = seen[static_cast<std::size_t>(offset)];
    seen[static_cast<std::size_t>(offset)] = true;
    return marked;
  }
  for (std::int64_t i = 0; i < dims[0].second; ++i) {
    if (marks_twice(dims.subspan(1), offset + i * dims[0].first, seen)) return true;
  }
  return false;
}

}  // namespace

std::pair<std::intptr_t, std::intptr_t> address_range(const View& view) {
  const auto size = static_cast<std::int64_t>(element_size(view.dtype));
  auto low = reinterpret_cast<std::intptr_t>(view.data);
  auto high = low + size;
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    (view.strides[d] < 0 ? low : high) += (view.shape[d] - 1) * view.strides[d] * size;
  }
  return {low, high};
}

bool same_elements(const View& a, const View& b) {
  const auto equal = [](Dims x, Dims y) {
    return x.size() == y.size() && (x.data() == y.data() || std::ranges::equal(x, y));
  };
  return a.data == b.data && a.dtype == b.dtype && equal(a.shape, b.shape) &&
         equal(a.strides, b.strides);
}

bool may_overlap(const View& a, const View& b) {
  if (numel(a.shape) == 0 || numel(b.shape) == 0) return false;
  const auto [a_low, a_high] = address_range(a);
  const auto [b_low, b_high] = address_range(b);
  return a_low < b_high && b_low < a_high;
}

bool repeats_elements(const View& view) {
  if (is_contiguous(view.shape, view.strides)) return false;
  std::array<StrideAndSize, kMaxRank> storage;
  std::size_t rank = 0;
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] > 1) storage[rank++] = {std::abs(view.strides[d]), view.shape[d]};
  }
  const std::span dims(storage.data(), rank);
  std::sort(dims.begin(), dims.end());
  // Usually each stride steps over everything that the smaller ones reach.
  bool nested = true;
  std::int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (stride == 0) return true;
    nested = nested && stride > reach;
    reach += stride * (size - 1);
  }
  if (nested) return false;
  std::vector<bool> seen(static_cast<std::size_t>(reach) + 1);
  return marks_twice(dims, 0, seen);
}

}  // namespace tensord::ops
