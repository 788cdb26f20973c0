#pragma once

#include <tensord/export.h>

#include <complex>
#include <concepts>
#include <cstdint>
#include <string>
#include <variant>

namespace tensord {

// A number without a dtype. As in PyTorch, only its kind (bool, integer, real, complex) takes part
// in type promotion.
class Scalar {
 public:
  // uint64_t holds only what int64_t cannot.
  using Value = std::variant<bool, std::int64_t, std::uint64_t, double, std::complex<double>>;

  // NOLINTBEGIN(google-explicit-constructor): numbers are meant to convert
  constexpr Scalar() noexcept : value_(std::int64_t{0}) {}
  template <std::same_as<bool> T>
  constexpr Scalar(T value) noexcept : value_(value) {}
  template <std::signed_integral T>
  constexpr Scalar(T value) noexcept : value_(std::int64_t{value}) {}
  template <std::unsigned_integral T, std::enable_if_t<!std::is_same_v<T, bool>, int> = 0>
  constexpr Scalar(T value) noexcept
      : value_(static_cast<std::int64_t>(value) < 0 ? Value(std::uint64_t{value})
                                                    : Value(static_cast<std::int64_t>(value))) {}
  template <std::floating_point T>
  constexpr Scalar(T value) noexcept : value_(static_cast<double>(value)) {}
  template <std::floating_point T>
  constexpr Scalar(std::complex<T> value) noexcept : value_(std::complex<double>(value)) {}
  // NOLINTEND(google-explicit-constructor)

  constexpr const Value& value() const noexcept { return value_; }

  // Equal in kind and value: 1 is not 1.0.
  friend bool operator==(const Scalar&, const Scalar&) = default;

 private:
  Value value_;
};

// As Python writes it ("true" apart), with the fewest digits that read back exactly.
TENSORD_API std::string to_string(const Scalar& scalar);

}  // namespace tensord
