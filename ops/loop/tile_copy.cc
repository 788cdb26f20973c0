#include "ops/loop/tile_copy.h"

#include <algorithm>
#include <cstring>

#include "ops/kernels/kernel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/loop/tile_copy.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// memcpy takes too long to start on rows of up to a few pages.
HWY_INLINE void copy_row(std::byte* to, const std::byte* from, std::size_t bytes) {
  const hn::ScalableTag<std::uint8_t> d;
  const std::size_t step = hn::Lanes(d);
  if (bytes >= 16 && bytes <= 64) {  // Pieces of 16 bytes, which may overlap.
    const std::size_t last = bytes - 16;
    std::memcpy(to, from, 16);
    if (bytes > 32) {
      std::memcpy(to + 16, from + 16, 16);
      std::memcpy(to + last - 16, from + last - 16, 16);
    }
    return void(std::memcpy(to + last, from + last, 16));
  }
  if (step < 32 || bytes < step || bytes > (16 << 10)) return void(std::memcpy(to, from, bytes));
  auto* const out = reinterpret_cast<std::uint8_t*>(to);
  const auto* const in = reinterpret_cast<const std::uint8_t*>(from);
  const std::size_t last = bytes - step;
#pragma GCC unroll 2
  for (std::size_t i = 0; i < last; i += step) hn::StoreU(hn::LoadU(d, in + i), d, out + i);
  hn::StoreU(hn::LoadU(d, in + last), d, out + last);
}

template <typename T>
void copy_elements(Plane to, Plane from, std::int64_t rows, std::int64_t columns) {
  constexpr auto kSize = static_cast<std::int64_t>(sizeof(T));
  if (columns < 8 && rows > columns) {  // Keep the longer loop inside.
    std::swap(rows, columns);
    std::swap(to.row_stride, to.column_stride);
    std::swap(from.row_stride, from.column_stride);
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    std::byte* const out = to.at(row, 0).data;
    const std::byte* const in = from.at(row, 0).data;
    if (to.column_stride == kSize && from.column_stride == kSize) {
      copy_row(out, in, static_cast<std::size_t>(columns * kSize));
    } else if (from.column_stride == 0) {
      T value;
      std::memcpy(&value, in, sizeof value);
      if (to.column_stride == kSize) {
        for (std::int64_t i = 0; i < columns; ++i) std::memcpy(out + i * kSize, &value, kSize);
      } else {
#pragma GCC unroll 4
        for (std::int64_t i = 0; i < columns; ++i)
          std::memcpy(out + i * to.column_stride, &value, kSize);
      }
    } else if (to.column_stride == kSize && from.column_stride == 2 * kSize) {
      // The compiler has vector code for a stride that it knows.
      for (std::int64_t i = 0; i < columns; ++i)
        std::memcpy(out + i * kSize, in + 2 * i * kSize, sizeof(T));
    } else {
#pragma GCC unroll 4
      for (std::int64_t i = 0; i < columns; ++i) {
        std::memcpy(out + i * to.column_stride, in + i * from.column_stride, sizeof(T));
      }
    }
  }
}

#if HWY_TARGET != HWY_SCALAR

// One square of as many elements a side as fit in 128 bits. Interleaving the two halves of the
// vectors log2(side) times transposes them.
template <typename T>
HWY_INLINE void transpose_square(Plane to, Plane from) {
  constexpr int kSide = 16 / sizeof(T);
  const hn::Full128<T> d;
  using Vectors = std::array<hn::Vec<decltype(d)>, kSide>;
  Vectors vectors;
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i)
    vectors[i] = hn::LoadU(d, reinterpret_cast<T*>(from.at(0, i).data));
#pragma GCC unroll 4
  for (int done = 1; done < kSide; done *= 2) {
    const Vectors before = vectors;
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      vectors[2 * i] = hn::InterleaveLower(d, before[i], before[i + kSide / 2]);
      vectors[2 * i + 1] = hn::InterleaveUpper(d, before[i], before[i + kSide / 2]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) hn::StoreU(vectors[i], d, reinterpret_cast<T*>(to.at(i, 0).data));
}

template <typename T>
void transpose(Plane to, Plane from, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kSide = 16 / sizeof(T);
  // The source's runs are too short for the hardware to prefetch, so ask for those ahead.
  constexpr std::int64_t kAhead = std::max<std::int64_t>(8, kSide);
  const std::int64_t whole_rows = rows - rows % kSide;
  const std::int64_t whole_columns = columns - columns % kSide;
  for (std::int64_t column = 0; column < whole_columns; column += kSide) {
    const bool more = column + kAhead + kSide <= columns;
    for (std::int64_t row = 0; row < whole_rows; row += kSide) {
      if (more && row % (4 * kSide) == 0) {
        for (std::int64_t i = 0; i < kSide; ++i) {
          __builtin_prefetch(from.at(row, column + kAhead + i).data, 0, 2);
        }
      }
      transpose_square<T>(to.at(row, column), from.at(row, column));
    }
  }
  copy_elements<T>(to.at(whole_rows, 0), from.at(whole_rows, 0), rows - whole_rows, whole_columns);
  copy_elements<T>(to.at(0, whole_columns), from.at(0, whole_columns), rows,
                   columns - whole_columns);
}

#endif

template <typename T>
void copy_tile_of(Plane to, Plane from, std::int64_t rows, std::int64_t columns) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_integral_v<T>) {
    constexpr auto kSize = static_cast<std::int64_t>(sizeof(T));
    if (to.column_stride == kSize && from.row_stride == kSize && from.column_stride != 0) {
      return transpose<T>(to, from, rows, columns);
    }
  }
#endif
  copy_elements<T>(to, from, rows, columns);
}

}  // namespace

void copy_any_tile(Plane to, Plane from, std::int64_t rows, std::int64_t columns,
                   std::size_t element_bytes) {
  visit_width(element_bytes, [&]<typename T>(T) { copy_tile_of<T>(to, from, rows, columns); });
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(copy_any_tile);

void copy_tile(Plane to, Plane from, std::int64_t rows, std::int64_t columns,
               std::size_t element_bytes) noexcept {
  HWY_DYNAMIC_DISPATCH(copy_any_tile)(to, from, rows, columns, element_bytes);
}

}  // namespace tensord::ops
#endif
