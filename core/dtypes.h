// The one table of dtypes, and the rules of promotion.
#pragma once

#include <tensord/dtype.h>
#include <tensord/scalar.h>

#include <array>
#include <complex>
#include <cstdint>
#include <optional>
#include <type_traits>

// Calls X once for each dtype that is not opaque. The order of the rows means nothing. It is a
// macro so that switches and the GPU's entry points can be made from it: other code reads kDTypes,
// which has the same columns, and every dtype.
// clang-format off
//  DType         element type          name             alias      npy    safetensors buffer dlpack
#define TENSORD_DTYPES(X)                                                                         \
  X(Bool,         bool,                 "bool",          "",        "b1",  "BOOL",     "?",   6)  \
  X(UInt8,        std::uint8_t,         "uint8",         "",        "u1",  "U8",       "B",   1)  \
  X(UInt16,       std::uint16_t,        "uint16",        "",        "u2",  "U16",      "H",   1)  \
  X(UInt32,       std::uint32_t,        "uint32",        "",        "u4",  "U32",      "I",   1)  \
  X(UInt64,       std::uint64_t,        "uint64",        "",        "u8",  "U64",      "L",   1)  \
  X(Int8,         std::int8_t,          "int8",          "",        "i1",  "I8",       "b",   0)  \
  X(Int16,        std::int16_t,         "int16",         "short",   "i2",  "I16",      "h",   0)  \
  X(Int32,        std::int32_t,         "int32",         "int",     "i4",  "I32",      "i",   0)  \
  X(Int64,        std::int64_t,         "int64",         "long",    "i8",  "I64",      "l",   0)  \
  X(Float16,      Float16,              "float16",       "half",    "f2",  "F16",      "e",   2)  \
  X(BFloat16,     BFloat16,             "bfloat16",      "",        "",    "BF16",     "",    4)  \
  X(Float32,      float,                "float32",       "float",   "f4",  "F32",      "f",   2)  \
  X(Float64,      double,               "float64",       "double",  "f8",  "F64",      "d",   2)  \
  X(Float8E4M3FN, Float8E4M3FN,         "float8_e4m3fn", "",        "",    "F8_E4M3",  "",    10) \
  X(Float8E5M2,   Float8E5M2,           "float8_e5m2",   "",        "",    "F8_E5M2",  "",    12) \
  X(Complex64,    std::complex<float>,  "complex64",     "cfloat",  "c8",  "C64",      "Zf",  5)  \
  X(Complex128,   std::complex<double>, "complex128",    "cdouble", "c16", "",         "Zd",  5)

//  DType               name                    safetensors    dlpack bits
#define TENSORD_OPAQUE_DTYPES(X)                                         \
  X(Float8E4M3FNUZ,     "float8_e4m3fnuz",      "F8_E4M3FNUZ", 11,    8) \
  X(Float8E5M2FNUZ,     "float8_e5m2fnuz",      "F8_E5M2FNUZ", 13,    8) \
  X(Float8E8M0FNU,      "float8_e8m0fnu",       "F8_E8M0",     14,    8) \
  X(Float4E2M1FNX2,     "float4_e2m1fn_x2",     "F4",          17,    4) \
  X(Float6E2M3FNPacked, "float6_e2m3fn_packed", "F6_E2M3",     15,    6) \
  X(Float6E3M2FNPacked, "float6_e3m2fn_packed", "F6_E3M2",     16,    6)
// clang-format on

namespace tensord {

// In order of promotion.
enum class Kind { kBool, kInteger, kReal, kComplex };

template <typename T>
inline constexpr bool kIsComplex = false;
template <typename T>
inline constexpr bool kIsComplex<std::complex<T>> = true;

template <typename T>
inline constexpr bool kIsSmallFloat = std::is_class_v<T> && !kIsComplex<T>;

template <typename T>
inline constexpr Kind kKindOf = std::is_same_v<T, bool> ? Kind::kBool
                                : std::is_integral_v<T> ? Kind::kInteger
                                : kIsComplex<T>         ? Kind::kComplex
                                                        : Kind::kReal;

// A row of the table. Each text ends in a null, and is empty where there is no such name.
struct DTypeInfo {
  DType dtype;       // Its number is the protocol's and the catalog's.
  std::size_t size;  // In bytes.
  Kind kind;
  bool is_unsigned;
  std::string_view name;         // PyTorch's,
  std::string_view alias;        // and its other one.
  std::string_view npy;          // NumPy's "descr", without the byte order.
  std::string_view safetensors;  // That format's "dtype".
  std::string_view buffer;       // The format in Python's buffer protocol.
  std::uint8_t dlpack;           // A DLDataTypeCode.
  std::uint8_t bits;             // Of one value: fewer than an element's where values are packed.
};

// clang-format off
#define TENSORD_ROW(Name, T, ...) \
  DTypeInfo{DType::k##Name, sizeof(T), kKindOf<T>, std::is_unsigned_v<T>, __VA_ARGS__, 8 * sizeof(T)},
#define TENSORD_OPAQUE_ROW(Name, name, safetensors, ...) \
  DTypeInfo{DType::k##Name, 1, Kind::kReal, false, name, "", "", safetensors, "", __VA_ARGS__},
inline constexpr std::array kDTypes = {
    TENSORD_DTYPES(TENSORD_ROW) TENSORD_OPAQUE_DTYPES(TENSORD_OPAQUE_ROW)};
// clang-format on
#undef TENSORD_OPAQUE_ROW
#undef TENSORD_ROW

inline constexpr int kDTypeCount = kDTypes.size();
inline constexpr std::size_t kLargestElement = 16;

// Both refuse a number that names no dtype.
TENSORD_API const DTypeInfo& info_of(DType dtype);
DType dtype_from_number(int number);

// The dtype that has `text` in a column, such as &DTypeInfo::npy.
std::optional<DType> find_dtype(std::string_view DTypeInfo::*column, std::string_view text);

Kind kind_of(DType dtype);
Kind kind_of(const Scalar& scalar) noexcept;

constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3FN || dtype == DType::kFloat8E5M2;
}
// Whether its elements are only moved, as bytes. No kernel is compiled for such a dtype.
constexpr bool is_opaque(DType dtype) {
  return dtype >= DType::kFloat8E4M3FNUZ && dtype <= DType::kFloat6E3M2FNPacked;
}
constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// torch.promote_types, and for uint16, uint32 and uint64, which it refuses, the narrowest integer
// that holds both (int64 at most).
DType promote_types(DType a, DType b);

// For whatever needs the values of an opaque dtype.
[[noreturn]] TENSORD_API void refuse_opaque(DType dtype);

// Returns visitor(T{}), where T is the element type of `dtype`. Refuses an opaque one.
template <typename Visitor>
decltype(auto) visit_dtype(DType dtype, const Visitor& visitor) {
  switch (dtype) {
#define TENSORD_CASE(Name, T, ...) \
  case DType::k##Name: return visitor(T{});  // NOLINT(bugprone-macro-parentheses): it is a type
    TENSORD_DTYPES(TENSORD_CASE)
#undef TENSORD_CASE
    default: refuse_opaque(dtype);
  }
}

}  // namespace tensord
