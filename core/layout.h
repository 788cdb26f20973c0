// How a tensor's elements lie in its storage, and the one validator of that.
#pragma once

#include <tensord/dtype.h>
#include <tensord/shape.h>

#include <cstdint>
#include <span>

namespace tensord {

using Dims = std::span<const std::int64_t>;

// No storage is larger, so sums of a few sizes and offsets cannot overflow.
inline constexpr std::uint64_t kMaxBytes = std::uint64_t{1} << 60;

struct Layout {
  DType dtype = DType::kFloat32;
  Shape shape;
  Strides strides;
  std::int64_t offset = 0;  // In elements, from the start of the storage.

  friend bool operator==(const Layout&, const Layout&) = default;
};

// Checks the rank, that no size is negative, and that the size in bytes is within kMaxBytes.
void check_shape(Dims shape, DType dtype);

// Checks the shape, and that every element lies within a storage of that size.
void check_layout(const Layout& layout, std::uint64_t storage_bytes);

// Row-major, from the start of a storage. Checks the shape.
Layout contiguous_layout(Shape shape, DType dtype);

// The rest take what has been checked.

std::int64_t numel(Dims shape) noexcept;
std::uint64_t nbytes(const Layout& layout);
Strides contiguous_strides(Dims shape);
bool is_contiguous(Dims shape, Dims strides) noexcept;

// Whether the elements cover a range exactly once, in any order of dimensions.
bool is_dense(Dims shape, Dims strides) noexcept;

// Turns a dimension that may count from the end into an index. Refuses one out of range.
std::size_t wrap_dim(std::int64_t dim, std::size_t rank);

Shape broadcast_shapes(Dims a, Dims b);

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t multiple) noexcept {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace tensord
