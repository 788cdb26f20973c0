#include "core/layout.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/fail.h"

namespace tensord {

void check_shape(Dims shape, DType dtype) {
  if (shape.size() > kMaxRank) {
    fail_invalid("the shape has ", shape.size(), " dimensions; the limit is ", kMaxRank);
  }
  std::uint64_t bytes = element_size(dtype);
  for (const std::int64_t size : shape) {
    if (size < 0) fail_invalid("the shape ", shape, " has a negative size");
    // A size of 0 counts as 1, so that the strides of an empty tensor cannot overflow either.
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes) ||
        bytes > kMaxBytes) {
      fail_invalid("the shape ", shape, " of ", dtype, " overflows: a tensor holds at most ",
                   format_bytes(kMaxBytes));
    }
  }
}

void check_layout(const Layout& layout, std::uint64_t storage_bytes) {
  check_shape(layout.shape, layout.dtype);
  if (layout.strides.size() != layout.shape.size()) {
    fail_invalid("the shape ", layout.shape, " and the strides ", layout.strides,
                 " differ in rank");
  }
  const auto limit = static_cast<std::int64_t>(kMaxBytes / element_size(layout.dtype));
  bool sane = layout.offset >= 0 && layout.offset <= limit;
  std::int64_t last = layout.offset;
  for (std::size_t d = 0; sane && d < layout.shape.size(); ++d) {
    std::int64_t reach = 0;
    sane = layout.strides[d] >= 0 && layout.strides[d] <= limit &&
           !__builtin_mul_overflow(std::max<std::int64_t>(layout.shape[d] - 1, 0),
                                   layout.strides[d], &reach) &&
           reach <= limit && (last += reach) <= limit;
  }
  if (!sane || (numel(layout.shape) > 0 &&
                std::cmp_greater_equal(last, storage_bytes / element_size(layout.dtype)))) {
    fail_invalid("the shape ", layout.shape, " of ", layout.dtype, " with strides ", layout.strides,
                 " and offset ", layout.offset, " reaches outside its storage of ", storage_bytes,
                 " bytes");
  }
}

Layout contiguous_layout(Shape shape, DType dtype) {
  check_shape(shape, dtype);
  Strides strides = contiguous_strides(shape);
  return {dtype, std::move(shape), std::move(strides), 0};
}

std::int64_t numel(Dims shape) noexcept {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

std::uint64_t nbytes(const Layout& layout) {
  return static_cast<std::uint64_t>(numel(layout.shape)) * element_size(layout.dtype);
}

Strides contiguous_strides(Dims shape) {
  Strides strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    strides[d] = stride;
    stride *= std::max<std::int64_t>(shape[d], 1);
  }
  return strides;
}

bool is_contiguous(Dims shape, Dims strides) noexcept {
  if (numel(shape) == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    if (shape[d] != 1 && strides[d] != expected) return false;
    expected *= shape[d];
  }
  return true;
}

bool is_dense(Dims shape, Dims strides) noexcept {
  const std::int64_t count = numel(shape);
  // Each step needs the one dimension that continues the range covered so far.
  for (std::int64_t covered = 1; covered < count;) {
    std::size_t d = 0;
    while (d < shape.size() && (shape[d] == 1 || strides[d] != covered)) ++d;
    if (d == shape.size()) return false;
    covered *= shape[d];
  }
  return true;
}

std::size_t wrap_dim(std::int64_t dim, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  if (dim < -count || dim >= count) {
    fail_invalid("dimension ", dim, " is out of range for ", rank, " dimensions");
  }
  return static_cast<std::size_t>(dim < 0 ? dim + count : dim);
}

Shape broadcast_shapes(Dims a, Dims b) {
  Shape result(std::max(a.size(), b.size()));
  for (std::size_t back = 1; back <= result.size(); ++back) {
    const std::int64_t x = back <= a.size() ? a[a.size() - back] : 1;
    const std::int64_t y = back <= b.size() ? b[b.size() - back] : 1;
    if (x != y && x != 1 && y != 1) fail_invalid("the shapes ", a, " and ", b, " do not broadcast");
    result[result.size() - back] = x == 1 ? y : x;
  }
  return result;
}

}  // namespace tensord
