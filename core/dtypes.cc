#include "core/dtypes.h"

#include <algorithm>
#include <array>

#include "core/fail.h"

namespace tensord {
namespace {

struct Description {
  std::string_view name;
  std::string_view alias;
  std::size_t size;
  Kind kind;
};

constexpr std::array<Description, kDTypeCount> kDescriptions = {{
    {"bool", "", 1, Kind::kBool},
    {"uint8", "", 1, Kind::kInteger},
    {"uint16", "", 2, Kind::kInteger},
    {"uint32", "", 4, Kind::kInteger},
    {"uint64", "", 8, Kind::kInteger},
    {"int8", "", 1, Kind::kInteger},
    {"int16", "short", 2, Kind::kInteger},
    {"int32", "int", 4, Kind::kInteger},
    {"int64", "long", 8, Kind::kInteger},
    {"float16", "half", 2, Kind::kReal},
    {"bfloat16", "", 2, Kind::kReal},
    {"float32", "float", 4, Kind::kReal},
    {"float64", "double", 8, Kind::kReal},
    {"float8_e4m3fn", "", 1, Kind::kReal},
    {"float8_e5m2", "", 1, Kind::kReal},
    {"complex64", "cfloat", 8, Kind::kComplex},
    {"complex128", "cdouble", 16, Kind::kComplex},
}};

[[noreturn, gnu::noinline]] void refuse_number(int number) {
  fail_invalid("no dtype has the number ", number);
}

const Description& describe(DType dtype) {
  const std::size_t index = static_cast<std::size_t>(dtype) - 1;
  if (index >= kDescriptions.size()) [[unlikely]]
    refuse_number(static_cast<int>(dtype));
  return kDescriptions[index];
}

bool is_unsigned(DType dtype) { return dtype >= DType::kUInt8 && dtype <= DType::kUInt64; }

}  // namespace

DType dtype_from_number(int number) {
  if (number < 1 || number > kDTypeCount) refuse_number(number);
  return static_cast<DType>(number);
}

std::string_view to_string(DType dtype) { return describe(dtype).name; }
std::size_t element_size(DType dtype) { return describe(dtype).size; }
Kind kind_of(DType dtype) { return describe(dtype).kind; }

Kind kind_of(const Scalar& scalar) noexcept {
  constexpr std::array kKinds = {Kind::kBool, Kind::kInteger, Kind::kInteger, Kind::kReal,
                                 Kind::kComplex};
  return kKinds[scalar.value().index()];
}

DType parse_dtype(std::string_view name) {
  constexpr std::string_view kPrefix = "torch.";
  const std::string_view bare = name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0);
  std::string known;
  for (int number = 1; const Description& description : kDescriptions) {
    if (bare == description.name || (!bare.empty() && bare == description.alias)) {
      return static_cast<DType>(number);
    }
    known += str_cat(number++ > 1 ? ", " : "", description.name);
  }
  fail_invalid("unknown dtype ", quote(name), "; use one of ", known);
}

DType promote_types(DType a, DType b) {
  if (a == b) return a;
  if (std::pair(kind_of(a), element_size(a)) < std::pair(kind_of(b), element_size(b))) {
    std::swap(a, b);
  }
  // Now `a` is of the higher kind or, within a kind, at least as wide.
  if (a == DType::kComplex64 && b == DType::kFloat64) return DType::kComplex128;
  if (kind_of(a) != kind_of(b)) return a;
  if (kind_of(a) != Kind::kInteger) return element_size(a) == element_size(b) ? DType::kFloat32 : a;
  const bool holds_both =
      is_unsigned(a) == is_unsigned(b) || (is_unsigned(b) && element_size(a) > element_size(b));
  if (holds_both) return a;
  return element_size(a) == 1   ? DType::kInt16
         : element_size(a) == 2 ? DType::kInt32
                                : DType::kInt64;
}

}  // namespace tensord
