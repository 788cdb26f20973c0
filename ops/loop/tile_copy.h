// Copying a rectangle of elements between any two arrangements.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensord::ops {

// Where a rectangle's elements are. Strides are in bytes.
struct Plane {
  std::byte* data;
  std::int64_t row_stride;
  std::int64_t column_stride;

  // The rectangle that starts at that element.
  Plane at(std::int64_t row, std::int64_t column) const noexcept {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// The two must be apart. Transposes in vector registers where `from` runs down the columns and `to`
// along the rows.
void copy_tile(Plane to, Plane from, std::int64_t rows, std::int64_t columns,
               std::size_t element_bytes) noexcept;

}  // namespace tensord::ops
