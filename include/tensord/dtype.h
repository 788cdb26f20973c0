#pragma once

#include <tensord/export.h>
#include <tensord/floats.h>

#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace tensord {

// The numbers are those of the protocol and the catalog, and never change.
enum class DType : std::uint8_t {
  kBool = 1,
  kUInt8 = 2,
  kUInt16 = 3,
  kUInt32 = 4,
  kUInt64 = 5,
  kInt8 = 6,
  kInt16 = 7,
  kInt32 = 8,
  kInt64 = 9,
  kFloat16 = 10,
  kBFloat16 = 11,
  kFloat32 = 12,
  kFloat64 = 13,
  kFloat8E4M3FN = 14,
  kFloat8E5M2 = 15,
  kComplex64 = 16,
  kComplex128 = 17,

  // The rest are opaque: they are stored, viewed and copied, but have no arithmetic, conversions or
  // C++ type. view_dtype(DType::kUInt8) gives their bytes.
  kFloat8E4M3FNUZ = 18,
  kFloat8E5M2FNUZ = 19,
  kFloat8E8M0FNU = 20,
  // An element of these is a byte too. One holds two values of 4 bits, or three hold four of 6.
  kFloat4E2M1FNX2 = 21,
  kFloat6E2M3FNPacked = 22,
  kFloat6E3M2FNPacked = 23,
};

// PyTorch's name, such as "float32".
TENSORD_API std::string_view to_string(DType dtype);

// Takes PyTorch's names and aliases ("half", "long"), with or without "torch.".
TENSORD_API DType parse_dtype(std::string_view name);

// In bytes.
TENSORD_API std::size_t element_size(DType dtype);

// The dtype whose elements are of the C++ type T.
template <typename T>
constexpr DType dtype_of() noexcept {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_integral_v<U> && sizeof(U) == 1) {
    return std::is_signed_v<U> ? DType::kInt8 : DType::kUInt8;
  } else if constexpr (std::is_integral_v<U> && sizeof(U) == 2) {
    return std::is_signed_v<U> ? DType::kInt16 : DType::kUInt16;
  } else if constexpr (std::is_integral_v<U> && sizeof(U) == 4) {
    return std::is_signed_v<U> ? DType::kInt32 : DType::kUInt32;
  } else if constexpr (std::is_integral_v<U> && sizeof(U) == 8) {
    return std::is_signed_v<U> ? DType::kInt64 : DType::kUInt64;
  } else if constexpr (std::is_same_v<U, Float16>) {
    return DType::kFloat16;
  } else if constexpr (std::is_same_v<U, BFloat16>) {
    return DType::kBFloat16;
  } else if constexpr (std::is_same_v<U, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<U, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<U, Float8E4M3FN>) {
    return DType::kFloat8E4M3FN;
  } else if constexpr (std::is_same_v<U, Float8E5M2>) {
    return DType::kFloat8E5M2;
  } else if constexpr (std::is_same_v<U, std::complex<float>>) {
    return DType::kComplex64;
  } else {
    static_assert(std::is_same_v<U, std::complex<double>>, "no dtype has this element type");
    return DType::kComplex128;
  }
}

}  // namespace tensord
