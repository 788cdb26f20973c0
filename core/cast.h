// Converting single values between element types, as copy_ does.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <limits>
#include <span>

#include "core/dtypes.h"

namespace tensord {

// Truncates, and is defined where static_cast is not: NaN and values beyond the 32- or 64-bit
// signed range give that range's lowest value, which then wraps into To.
template <typename To, typename From>
constexpr To truncate_to_integer(From value) noexcept {
  if constexpr (std::is_same_v<To, std::uint64_t>) {
    if (value >= From{0x1p63} && value < From{0x1p64}) return static_cast<To>(value);
  }
  constexpr bool kNarrow = sizeof(To) < 4 || std::is_same_v<To, std::int32_t>;
  using Wide = std::conditional_t<kNarrow, std::int32_t, std::int64_t>;
  constexpr auto kLowest = static_cast<From>(std::numeric_limits<Wide>::lowest());
  return static_cast<To>(static_cast<Wide>(value > kLowest && value < -kLowest ? value : kLowest));
}

template <typename To, typename From>
constexpr To cast(From value) noexcept {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsSmallFloat<From>) {
    return cast<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != From{};
  } else if constexpr (kIsComplex<To> && kIsComplex<From>) {
    return static_cast<To>(value);
  } else if constexpr (kIsComplex<From>) {
    return cast<To>(value.real());
  } else if constexpr (kIsComplex<To>) {
    return To(cast<typename To::value_type>(value));
  } else if constexpr (kIsSmallFloat<To>) {
    return To(static_cast<float>(value));  // Through float, as in PyTorch.
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return truncate_to_integer<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <typename To>
To cast(const Scalar& scalar) {
  return std::visit([](auto value) { return cast<To>(value); }, scalar.value());
}

// Any process can write any byte to a bool tensor, and C++ allows a bool only 0 and 1. So memory
// is read as Stored<T> and then cast.
template <typename T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;

// The bytes of one element of some dtype.
struct Element {
  alignas(kLargestElement) std::array<std::byte, kLargestElement> bytes{};

  template <typename T>
  T as() const noexcept {
    T value;
    std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof value);
    return value;
  }
};

// Wraps, truncates or rounds as cast() does. An opaque dtype takes only 0, as a zero byte.
Element to_element(const Scalar& scalar, DType dtype);

// Refuses a value beyond the dtype's range, and an imaginary part that would be lost. As in
// PyTorch, a fraction is not a misfit. Unlike there, a negative integer is one for an unsigned
// dtype.
void check_fits(const Scalar& scalar, DType dtype);

// The same for each of `values`, which are of widest_like() some dtype. This one also refuses what
// would not be the same number afterwards, short of a float's rounding: a fraction for an integer
// dtype, and anything but 0 and 1 for bool.
void check_all_stay(std::span<const std::byte> values, DType wide, DType dtype);

// int64, uint64, float64 or complex128: one that holds every value of the dtype.
DType widest_like(DType dtype) noexcept;

// Reads the element at `address`, which need not be aligned.
Scalar load_scalar(const void* address, DType dtype);

}  // namespace tensord
