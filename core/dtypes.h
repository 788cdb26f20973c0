// What the implementation knows about dtypes: their kinds, promotion and C++ element types.
#pragma once

#include <tensord/dtype.h>
#include <tensord/scalar.h>

#include <complex>
#include <cstdint>
#include <type_traits>

namespace tensord {

inline constexpr int kDTypeCount = 17;  // They are numbered from 1.
inline constexpr std::size_t kLargestElement = 16;

// In order of promotion.
enum class Kind { kBool, kInteger, kReal, kComplex };

// Refuses a number that names no dtype.
DType dtype_from_number(int number);

Kind kind_of(DType dtype);
Kind kind_of(const Scalar& scalar) noexcept;

constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3FN || dtype == DType::kFloat8E5M2;
}
constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// torch.promote_types, and for uint16, uint32 and uint64, which it refuses, the narrowest integer
// that holds both (int64 at most).
DType promote_types(DType a, DType b);

template <typename T>
inline constexpr bool kIsComplex = false;
template <typename T>
inline constexpr bool kIsComplex<std::complex<T>> = true;

template <typename T>
inline constexpr bool kIsSmallFloat = std::is_class_v<T> && !kIsComplex<T>;

// Returns visitor(T{}), where T is the element type of `dtype`.
template <typename Visitor>
decltype(auto) visit_dtype(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::kBool: return visitor(bool{});
    case DType::kUInt8: return visitor(std::uint8_t{});
    case DType::kUInt16: return visitor(std::uint16_t{});
    case DType::kUInt32: return visitor(std::uint32_t{});
    case DType::kUInt64: return visitor(std::uint64_t{});
    case DType::kInt8: return visitor(std::int8_t{});
    case DType::kInt16: return visitor(std::int16_t{});
    case DType::kInt32: return visitor(std::int32_t{});
    case DType::kInt64: return visitor(std::int64_t{});
    case DType::kFloat16: return visitor(Float16{});
    case DType::kBFloat16: return visitor(BFloat16{});
    case DType::kFloat32: return visitor(float{});
    case DType::kFloat64: return visitor(double{});
    case DType::kFloat8E4M3FN: return visitor(Float8E4M3FN{});
    case DType::kFloat8E5M2: return visitor(Float8E5M2{});
    case DType::kComplex64: return visitor(std::complex<float>{});
    case DType::kComplex128: break;
  }
  return visitor(std::complex<double>{});
}

}  // namespace tensord
