// Loading and storing vectors of float32 that are kept as float32, float16 or bfloat16. Highway
// includes this once per instruction set.
#if defined(TENSORD_OPS_HALF_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORD_OPS_HALF_VECTORS_INL_H_
#undef TENSORD_OPS_HALF_VECTORS_INL_H_
#else
#define TENSORD_OPS_HALF_VECTORS_INL_H_
#endif

#include <hwy/highway.h>
#include <tensord/floats.h>

#include <array>
#include <bit>
#include <cmath>
#include <concepts>

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <std::floating_point T>
HWY_INLINE auto load(const T* from) {
  return hn::LoadU(hn::ScalableTag<T>{}, from);
}

template <std::floating_point T>
HWY_INLINE void store(hn::Vec<hn::ScalableTag<T>> value, T* to) {
  hn::StoreU(value, hn::ScalableTag<T>{}, to);
}

using DFloat = hn::ScalableTag<float>;

// float(value) in fewer steps.
HWY_INLINE float from_bfloat16(BFloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits()} << 16);
}

// BFloat16(value) in fewer steps, which the compiler can vectorize. Every NaN becomes the same one.
HWY_INLINE BFloat16 to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return BFloat16::from_bits(static_cast<std::uint16_t>(std::isnan(value) ? 0x7FC0 : rounded));
}

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

// Highway's emulation of float16 truncates, and mistreats infinities.
template <typename Half>
requires std::is_class_v<Half> HWY_INLINE hn::Vec<DFloat> load(const Half* from) {
  std::array<float, hn::MaxLanes(DFloat{})> lanes;
  for (std::size_t i = 0; i < lanes.size(); ++i) lanes[i] = from[i];
  return load(lanes.data());
}

template <typename Half>
requires std::is_class_v<Half> HWY_INLINE void store(hn::Vec<DFloat> value, Half* to) {
  std::array<float, hn::MaxLanes(DFloat{})> lanes;
  store(value, lanes.data());
  for (std::size_t i = 0; i < lanes.size(); ++i) to[i] = Half(lanes[i]);
}

#else

using DWord = hn::RebindToUnsigned<DFloat>;
using DShort = hn::Rebind<std::uint16_t, DFloat>;
using DHalf = hn::Rebind<hwy::float16_t, DFloat>;

HWY_INLINE hn::Vec<DFloat> load(const Float16* from) {
  return hn::PromoteTo(DFloat{}, hn::LoadU(DHalf{}, reinterpret_cast<const hwy::float16_t*>(from)));
}

HWY_INLINE void store(hn::Vec<DFloat> value, Float16* to) {
  hn::StoreU(hn::DemoteTo(DHalf{}, value), DHalf{}, reinterpret_cast<hwy::float16_t*>(to));
}

HWY_INLINE hn::Vec<DFloat> load(const BFloat16* from) {
  const auto bits = hn::LoadU(DShort{}, reinterpret_cast<const std::uint16_t*>(from));
  return hn::BitCast(DFloat{}, hn::ShiftLeft<16>(hn::PromoteTo(DWord{}, bits)));
}

// Highway truncates to bfloat16. This rounds to nearest even, and keeps a NaN one. The result is in
// the upper half of each word.
template <typename Floats>
HWY_INLINE auto round_to_bfloat16(Floats value) {
  const hn::RebindToUnsigned<hn::DFromV<Floats>> d;
  const auto bits = hn::BitCast(d, value);
  const auto rounded = bits + hn::Set(d, 0x7FFF) + hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
  return hn::IfThenElse(hn::RebindMask(d, hn::IsNaN(value)), hn::Set(d, 0x7FC00000), rounded);
}

HWY_INLINE void store(hn::Vec<DFloat> value, BFloat16* to) {
  const auto high =
      hn::BitCast(hn::RebindToSigned<DFloat>{}, hn::ShiftRight<16>(round_to_bfloat16(value)));
  hn::StoreU(hn::DemoteTo(DShort{}, high), DShort{}, reinterpret_cast<std::uint16_t*>(to));
}

// Twice as many bfloat16 as a vector has lanes, the even ones apart from the odd. That takes no
// shuffles, and the order does not matter to an elementwise op.
struct Pair {
  hn::Vec<DFloat> even;
  hn::Vec<DFloat> odd;
};

HWY_INLINE Pair load_step(const BFloat16* from) {
  const auto bits = hn::BitCast(DWord{}, hn::LoadU(hn::ScalableTag<std::uint16_t>{},
                                                   reinterpret_cast<const std::uint16_t*>(from)));
  return {hn::BitCast(DFloat{}, hn::ShiftLeft<16>(bits)),
          hn::BitCast(DFloat{}, hn::And(bits, hn::Set(DWord{}, 0xFFFF0000)))};
}

HWY_INLINE void store(Pair value, BFloat16* to) {
  const hn::ScalableTag<std::uint16_t> d;
  const auto bits = hn::OrAnd(hn::ShiftRight<16>(round_to_bfloat16(value.even)),
                              round_to_bfloat16(value.odd), hn::Set(DWord{}, 0xFFFF0000));
  hn::StoreU(hn::BitCast(d, bits), d, reinterpret_cast<std::uint16_t*>(to));
}

HWY_INLINE Pair as_pair(Pair pair) { return pair; }
HWY_INLINE Pair as_pair(hn::Vec<DFloat> both) { return {both, both}; }

template <auto kFunction, typename B, typename C>
HWY_INLINE Pair apply_to_step(Pair a, B b, C c, hn::Vec<DFloat> p) {
  return {kFunction(a.even, as_pair(b).even, as_pair(c).even, p),
          kFunction(a.odd, as_pair(b).odd, as_pair(c).odd, p)};
}

#endif

// A step is what a kernel takes at once: a vector, or a Pair where there is one for the type.
template <typename S>
HWY_INLINE auto load_step(const S* from) {
  return load(from);
}

template <auto kFunction, typename V>
HWY_INLINE V apply_to_step(V a, V b, V c, V p) {
  return kFunction(a, b, c, p);
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
