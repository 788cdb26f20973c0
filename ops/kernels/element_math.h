// The arithmetic of single elements, where C++'s own differs from PyTorch's or is undefined.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

// For what the GPU's kernels call too, and that cannot be constexpr.
#ifdef __CUDACC__
#define TENSORD_ELEMENTWISE __host__ __device__ __forceinline__
#else
#define TENSORD_ELEMENTWISE inline
#endif

namespace tensord::ops::math {

// An unsigned type in which T's sums and products wrap, and which is not promoted to int.
template <typename T>
using Wrapping = std::conditional_t<sizeof(T) <= 4, std::uint32_t, std::uint64_t>;

template <typename T>
constexpr T add(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}

template <typename T>
constexpr T sub(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) - static_cast<Wrapping<T>>(b));
}

template <typename T>
constexpr T mul(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}

// Zero divisors are refused beforehand, but a process that ignores the lock could still write one.
template <typename T>
constexpr T div_trunc(T a, T b) {
  if constexpr (std::is_signed_v<T>) {
    if (b == -1) return sub(T{0}, a);
  }
  return b == 0 ? T{0} : static_cast<T>(a / b);
}

// For the real types. PyTorch first rounds the quotient to S, the type that is stored.
template <typename S, typename T>
TENSORD_ELEMENTWISE T div_trunc_as(T a, T b) {
  return std::trunc(static_cast<T>(S(a / b)));
}

template <typename T>
TENSORD_ELEMENTWISE T div_floor(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    // As in Python. floor(a / b) would be wrong where the division rounds up to a whole number.
    if (b == 0) return a / b;
    const T remainder = std::fmod(a, b);
    T quotient = (a - remainder) / b;
    if (remainder != 0 && (b < 0) != (remainder < 0)) quotient -= 1;
    if (quotient == 0) return std::copysign(T{0}, a / b);
    const T whole = std::floor(quotient);
    return quotient - whole > T{0.5} ? whole + 1 : whole;
  } else {
    const T quotient = div_trunc(a, b);
    if constexpr (std::is_signed_v<T>) {
      if ((a < 0) != (b < 0) && mul(quotient, b) != a) return sub(quotient, T{1});
    }
    return quotient;
  }
}

template <typename T>
constexpr T pow(T base, T exponent) {
  if constexpr (std::is_signed_v<T>) {
    if (exponent < 0) return base != 1 && base != -1 ? T{0} : (exponent & 1) != 0 ? base : T{1};
  }
  T result = 1;
  for (; exponent != 0; exponent = static_cast<T>(exponent / 2), base = mul(base, base)) {
    if ((exponent & 1) != 0) result = mul(result, base);
  }
  return result;
}

// NaN if either is.
template <typename T>
TENSORD_ELEMENTWISE T max(T a, T b) {
  return a < b || std::isnan(b) ? b : a;
}

template <typename T>
TENSORD_ELEMENTWISE T min(T a, T b) {
  return b < a || std::isnan(b) ? b : a;
}

// The textbook complex product, as in PyTorch. std::complex's calls a library function to mend
// infinities.
template <typename T>
TENSORD_ELEMENTWISE T times(T a, T b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

// SplitMix64: a state that advances by equal steps, and is mixed to give each result.
inline constexpr std::uint64_t kRandomStep = 0x9E3779B97F4A7C15;

constexpr std::uint64_t random_state(std::uint64_t seed, std::uint64_t index) {
  return seed + (index + 1) * kRandomStep;
}

constexpr std::uint64_t mixed(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Element `index` of the sequence. It needs no earlier one, so any thread can make any part.
constexpr std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) {
  return mixed(random_state(seed, index));
}

// In [0, 1).
template <typename T>
constexpr T unit_interval(std::uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return static_cast<float>(static_cast<std::int32_t>(bits >> 40)) * 0x1p-24F;
  } else {
    return static_cast<double>(static_cast<std::int64_t>(bits >> 11)) * 0x1p-53;
  }
}

}  // namespace tensord::ops::math
