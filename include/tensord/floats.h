#pragma once

#include <bit>
#include <cstdint>

namespace tensord {

// A floating-point format narrower than float, for storage only: compute in float. Narrowing
// rounds to nearest, ties to even. A format without infinities spends only its topmost pattern on
// NaN, and saturates.
template <typename Bits, int kExponentBits, int kMantissaBits, bool kHasInfinity>
class SmallFloat {
 public:
  SmallFloat() = default;
  constexpr explicit SmallFloat(float value) noexcept : bits_(static_cast<Bits>(narrow(value))) {}

  constexpr operator float() const noexcept {  // NOLINT(google-explicit-constructor): lossless
    const std::uint32_t sign = (bits_ & kSign) != 0 ? kFloatSign : 0;
    const std::uint32_t magnitude = bits_ & (kSign - 1);
    std::uint32_t wide = (magnitude << kShift) + kRebias;
    if (magnitude > kLargest) {
      wide = kFloatInfinity | (magnitude << kShift);
    } else if (kRebias != 0 && magnitude < (1U << kMantissaBits)) {
      wide = std::bit_cast<std::uint32_t>(std::bit_cast<float>(kSubnormalBase + magnitude) -
                                          std::bit_cast<float>(kSubnormalBase));
    }
    return std::bit_cast<float>(sign | wide);
  }

  static constexpr SmallFloat from_bits(Bits bits) noexcept {
    return std::bit_cast<SmallFloat>(bits);
  }
  static constexpr SmallFloat max() noexcept { return from_bits(static_cast<Bits>(kLargest)); }
  constexpr Bits bits() const noexcept { return bits_; }

 private:
  static constexpr std::uint32_t kFloatSign = 0x80000000U;
  static constexpr std::uint32_t kFloatInfinity = 0x7F800000U;
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr std::uint32_t kRebias = (128U - (1U << (kExponentBits - 1))) << 23;
  static constexpr std::uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  static constexpr std::uint32_t kNan = kSign - 1;
  static constexpr std::uint32_t kLargest = kHasInfinity ? kNan - (1U << kMantissaBits) : kNan - 1;
  // The float whose last place is worth our smallest subnormal: adding it rounds to our grid.
  static constexpr std::uint32_t kSubnormalBase = kRebias + ((kShift + 1U) << 23);

  static constexpr std::uint32_t narrow(float value) noexcept {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t sign = (wide & kFloatSign) != 0 ? kSign : 0;
    const std::uint32_t magnitude = wide & ~kFloatSign;
    if (magnitude > kFloatInfinity) return sign | kNan;
    if (kRebias != 0 && magnitude < kRebias + (1U << 23)) {
      const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kSubnormalBase);
      return sign | (std::bit_cast<std::uint32_t>(sum) - kSubnormalBase);
    }
    const std::uint32_t half = (1U << (kShift - 1)) - 1 + ((magnitude >> kShift) & 1);
    const std::uint32_t rounded = (magnitude - kRebias + half) >> kShift;
    const std::uint32_t overflow = kHasInfinity ? kLargest + 1 : kLargest;
    return sign | (rounded > kLargest ? overflow : rounded);
  }

  Bits bits_;
};

using Float16 = SmallFloat<std::uint16_t, 5, 10, true>;
using BFloat16 = SmallFloat<std::uint16_t, 8, 7, true>;
using Float8E4M3FN = SmallFloat<std::uint8_t, 4, 3, false>;
using Float8E5M2 = SmallFloat<std::uint8_t, 5, 2, true>;

}  // namespace tensord
