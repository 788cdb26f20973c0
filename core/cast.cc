#include "core/cast.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "core/fail.h"

namespace tensord {
namespace {

template <typename To, typename From>
bool fits(From value) {
  if constexpr (std::is_same_v<To, bool> || std::is_same_v<From, bool>) {
    return true;
  } else if constexpr (kIsComplex<To>) {
    const auto both = cast<std::complex<double>>(value);
    return fits<typename To::value_type>(both.real()) && fits<typename To::value_type>(both.imag());
  } else if constexpr (kIsComplex<From>) {
    return value.imag() == 0 && fits<To>(value.real());
  } else if constexpr (!std::is_integral_v<To>) {
    const double magnitude = std::abs(static_cast<double>(value));
    if (!std::isfinite(magnitude))
      return std::isnan(magnitude) || !std::is_same_v<To, Float8E4M3FN>;
    if constexpr (kIsSmallFloat<To>) {
      return magnitude <= static_cast<double>(static_cast<float>(To::max()));
    } else {
      return magnitude <= static_cast<double>(std::numeric_limits<To>::max());
    }
  } else if constexpr (std::is_floating_point_v<From>) {
    return value >= static_cast<double>(std::numeric_limits<To>::lowest()) &&
           value < std::ldexp(1.0, std::numeric_limits<To>::digits);
  } else {
    return std::in_range<To>(value);
  }
}

template <typename To, typename From>
bool stays(From value) {
  if constexpr (std::is_same_v<To, bool>) {
    return value == From{0} || value == From{1};
  } else if constexpr (std::is_integral_v<To> && kIsComplex<From>) {
    return value.imag() == 0 && stays<To>(value.real());
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return fits<To>(value) && value == std::trunc(value);
  } else {
    return fits<To>(value);
  }
}

template <typename From>
void check_all_stay(std::span<const std::byte> bytes, DType dtype) {
  const std::span values(reinterpret_cast<const From*>(bytes.data()), bytes.size() / sizeof(From));
  const auto misfit = visit_dtype(dtype, [&]<typename To>(To) {
    return std::ranges::find_if_not(values, [](From value) { return stays<To>(value); });
  });
  if (misfit != values.end())
    fail_invalid("the value ", Scalar(*misfit), " does not fit in ", dtype);
}

// Unlike a comparison, this tells -0.0 from 0.
bool is_zero(const Scalar& scalar) {
  return to_element(scalar, DType::kComplex128).bytes == Element{}.bytes;
}

std::string shortest(double value) {
  if (std::isnan(value)) return "nan";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

}  // namespace

Element to_element(const Scalar& scalar, DType dtype) {
  Element element;
  if (is_opaque(dtype) && is_zero(scalar)) return element;
  visit_dtype(dtype, [&]<typename T>(T) {
    const T value = cast<T>(scalar);
    std::memcpy(element.bytes.data(), &value, sizeof value);
  });
  return element;
}

void check_fits(const Scalar& scalar, DType dtype) {
  if (is_opaque(dtype) && is_zero(scalar)) return;
  const bool fitting = visit_dtype(dtype, [&]<typename T>(T) {
    return std::visit([](auto value) { return fits<T>(value); }, scalar.value());
  });
  if (!fitting) fail_invalid("the value ", scalar, " does not fit in ", dtype);
}

void check_all_stay(std::span<const std::byte> values, DType wide, DType dtype) {
  switch (wide) {
    case DType::kInt64: return check_all_stay<std::int64_t>(values, dtype);
    case DType::kUInt64: return check_all_stay<std::uint64_t>(values, dtype);
    case DType::kFloat64: return check_all_stay<double>(values, dtype);
    default: return check_all_stay<std::complex<double>>(values, dtype);
  }
}

DType widest_like(DType dtype) noexcept {
  if (kind_of(dtype) == Kind::kComplex) return DType::kComplex128;
  if (kind_of(dtype) == Kind::kReal) return DType::kFloat64;
  return dtype == DType::kUInt64 ? dtype : DType::kInt64;
}

Scalar load_scalar(const void* address, DType dtype) {
  return visit_dtype(dtype, [&]<typename T>(T) -> Scalar {
    Stored<T> value;
    std::memcpy(static_cast<void*>(&value), address, sizeof value);
    return cast<std::conditional_t<kIsSmallFloat<T>, float, T>>(value);
  });
}

std::string to_string(const Scalar& scalar) {
  return std::visit(
      []<typename T>(T value) -> std::string {
        if constexpr (std::is_same_v<T, bool>) {
          return value ? "true" : "false";
        } else if constexpr (std::is_integral_v<T>) {
          return std::to_string(value);
        } else if constexpr (kIsComplex<T>) {
          const std::string imaginary = shortest(value.imag());
          return str_cat(shortest(value.real()), imaginary[0] == '-' ? "" : "+", imaginary, "j");
        } else {
          const std::string text = shortest(value);
          return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
        }
      },
      scalar.value());
}

}  // namespace tensord
