// Conversions between float32 and the half-precision types, on which all their arithmetic rests.
#include "core/cast.h"
#include "ops/convert.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/vector_convert.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {

// Without instructions for float16, Highway's emulation truncates and mistreats infinities.
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

Converter vector_converter(DType /*to*/, DType /*from*/) { return nullptr; }

#else

namespace {

namespace hn = hwy::HWY_NAMESPACE;
using DFloat = hn::ScalableTag<float>;
using DWord = hn::RebindToUnsigned<DFloat>;
using DShort = hn::Rebind<std::uint16_t, DFloat>;
using DHalf = hn::Rebind<hwy::float16_t, DFloat>;

hn::Vec<DFloat> load(const float* from) { return hn::LoadU(DFloat{}, from); }

hn::Vec<DFloat> load(const Float16* from) {
  return hn::PromoteTo(DFloat{}, hn::LoadU(DHalf{}, reinterpret_cast<const hwy::float16_t*>(from)));
}

hn::Vec<DFloat> load(const BFloat16* from) {
  const auto bits = hn::LoadU(DShort{}, reinterpret_cast<const std::uint16_t*>(from));
  return hn::BitCast(DFloat{}, hn::ShiftLeft<16>(hn::PromoteTo(DWord{}, bits)));
}

void store(hn::Vec<DFloat> value, float* to) { hn::StoreU(value, DFloat{}, to); }

void store(hn::Vec<DFloat> value, Float16* to) {
  hn::StoreU(hn::DemoteTo(DHalf{}, value), DHalf{}, reinterpret_cast<hwy::float16_t*>(to));
}

// Highway truncates to bfloat16. This rounds to nearest even, and keeps a NaN from becoming
// infinite.
void store(hn::Vec<DFloat> value, BFloat16* to) {
  const DWord d;
  const auto bits = hn::BitCast(d, value);
  const auto rounded = bits + hn::Set(d, 0x7FFF) + hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
  const auto result = hn::IfThenElse(hn::RebindMask(d, hn::IsNaN(value)),
                                     hn::Or(bits, hn::Set(d, 0x7FFF0000)), rounded);
  const auto high = hn::BitCast(hn::RebindToSigned<DFloat>{}, hn::ShiftRight<16>(result));
  hn::StoreU(hn::DemoteTo(DShort{}, high), DShort{}, reinterpret_cast<std::uint16_t*>(to));
}

template <typename To, typename From>
void convert(void* to, const void* from, std::size_t count) noexcept {
  auto* const out = static_cast<To*>(to);
  const auto* const in = static_cast<const From*>(from);
  const std::size_t lanes = hn::Lanes(DFloat{});
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) store(load(in + i), out + i);
  for (; i < count; ++i) out[i] = cast<To>(in[i]);
}

template <typename T>
constexpr bool kHasVectors = std::is_same_v<T, float> || (kIsSmallFloat<T> && sizeof(T) == 2);

}  // namespace

Converter vector_converter(DType to, DType from) {
  return visit_dtype(to, [from]<typename To>(To) {
    return visit_dtype(from, []<typename From>(From) -> Converter {
      if constexpr (kHasVectors<To> && kHasVectors<From>) return convert<To, From>;
      return nullptr;
    });
  });
}

#endif

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(vector_converter);

Converter find_vector_converter(DType to, DType from) {
  return HWY_DYNAMIC_DISPATCH(vector_converter)(to, from);
}

}  // namespace tensord::ops
#endif
