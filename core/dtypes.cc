#include "core/dtypes.h"

#include <utility>

#include "core/fail.h"

namespace tensord {
namespace {

// The table's rows by their dtypes' numbers. Null where no dtype has the number.
constexpr auto kByNumber = [] {
  std::array<const DTypeInfo*, 256> rows{};
  for (const DTypeInfo& info : kDTypes) rows[static_cast<std::uint8_t>(info.dtype)] = &info;
  return rows;
}();

[[noreturn]] void refuse_dtype_number(int number) {
  fail_invalid("no dtype has the number ", number);
}

}  // namespace

void refuse_opaque(DType dtype) {
  fail(ErrorCode::kUnsupported, info_of(dtype).name,
       " is only stored, and has no arithmetic or conversions; view it as uint8 for its bytes");
}

const DTypeInfo& info_of(DType dtype) {
  const DTypeInfo* const info = kByNumber[static_cast<std::uint8_t>(dtype)];
  if (info == nullptr) refuse_dtype_number(static_cast<int>(dtype));
  return *info;
}

DType dtype_from_number(int number) {
  if (!std::in_range<std::uint8_t>(number)) refuse_dtype_number(number);
  return info_of(static_cast<DType>(number)).dtype;
}

std::optional<DType> find_dtype(std::string_view DTypeInfo::*column, std::string_view text) {
  for (const DTypeInfo& info : kDTypes) {
    if (!text.empty() && info.*column == text) return info.dtype;
  }
  return std::nullopt;
}

std::string_view to_string(DType dtype) { return info_of(dtype).name; }
std::size_t element_size(DType dtype) { return info_of(dtype).size; }
Kind kind_of(DType dtype) { return info_of(dtype).kind; }

Kind kind_of(const Scalar& scalar) noexcept {
  constexpr std::array kKinds = {Kind::kBool, Kind::kInteger, Kind::kInteger, Kind::kReal,
                                 Kind::kComplex};
  return kKinds[scalar.value().index()];
}

DType parse_dtype(std::string_view name) {
  constexpr std::string_view kPrefix = "torch.";
  const std::string_view bare = name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0);
  for (const auto column : {&DTypeInfo::name, &DTypeInfo::alias}) {
    if (const std::optional<DType> dtype = find_dtype(column, bare)) return *dtype;
  }
  std::string known;
  for (const DTypeInfo& info : kDTypes) known += str_cat(known.empty() ? "" : ", ", info.name);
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
  const bool holds_both = info_of(a).is_unsigned == info_of(b).is_unsigned ||
                          (info_of(b).is_unsigned && element_size(a) > element_size(b));
  if (holds_both) return a;
  return element_size(a) == 1   ? DType::kInt16
         : element_size(a) == 2 ? DType::kInt32
                                : DType::kInt64;
}

}  // namespace tensord
