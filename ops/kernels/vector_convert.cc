// The commonest conversions, and the scan that comes before those that can be refused.
#include <span>

#include "core/cast.h"
#include "ops/kernels/convert.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/vector_convert.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
#include "ops/kernels/half_vectors-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {

namespace {

template <typename T, typename... Types>
constexpr bool kIsOneOf = (std::is_same_v<T, Types> || ...);

template <typename T>
constexpr bool kHasVectors = kIsOneOf<T, float, Float16, BFloat16>;

template <typename T>
constexpr bool kIsCommon = kIsOneOf<T, std::uint8_t, std::int32_t, std::int64_t, float, double>;

// Each pair here is compiled for every instruction set.
template <typename A, typename B>
constexpr bool kIsTuned = (kHasVectors<A> && kHasVectors<B>) || (kIsCommon<A> && kIsCommon<B>) ||
                          (std::is_same_v<A, float> &&
                           (kIsSmallFloat<B> || kIsOneOf<B, bool, std::int8_t, std::int16_t>));

#if HWY_TARGET == HWY_AVX2

// AVX2 has no conversion to int64, but most values fit in an int32. Returns how many it converted,
// which is all of the whole vectors.
template <typename From>
HWY_INLINE std::size_t truncate_to_int64(std::int64_t* out, const From* in, std::size_t count) {
  const hn::RebindToSigned<DFloat> d;
  const hn::ScalableTag<std::int64_t> wide;
  const std::size_t lanes = hn::Lanes(d);
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto values = load(in + i);
    if (hn::AllTrue(DFloat{}, hn::Abs(values) < hn::Set(DFloat{}, 0x1p31F))) {
      const auto whole = hn::ConvertTo(d, values);
      const hn::Half<decltype(d)> half;
      hn::StoreU(hn::PromoteTo(wide, hn::LowerHalf(half, whole)), wide, out + i);
      hn::StoreU(hn::PromoteTo(wide, hn::UpperHalf(half, whole)), wide, out + i + lanes / 2);
    } else {
      for (std::size_t k = i; k < i + lanes; ++k) out[k] = cast<std::int64_t>(in[k]);
    }
  }
  return i;
}

// A whole number below 2^51 is in the low bits of its sum with 1.5 * 2^52.
HWY_INLINE std::size_t truncate_to_int64(std::int64_t* out, const double* in, std::size_t count) {
  const hn::ScalableTag<double> d;
  const hn::ScalableTag<std::int64_t> wide;
  const std::size_t lanes = hn::Lanes(d);
  const auto offset = hn::Set(d, 0x1.8p52);
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto values = hn::LoadU(d, in + i);
    if (hn::AllTrue(d, hn::Abs(values) < hn::Set(d, 0x1p51))) {
      const auto sum = hn::BitCast(wide, hn::Trunc(values) + offset);
      hn::StoreU(sum - hn::BitCast(wide, offset), wide, out + i);
    } else {
      for (std::size_t k = i; k < i + lanes; ++k) out[k] = cast<std::int64_t>(in[k]);
    }
  }
  return i;
}

#endif

template <typename To, typename From>
void convert(void* to, const void* from, std::size_t count) noexcept {
  auto* __restrict const out = static_cast<To*>(to);
  const auto* __restrict const in = static_cast<const Stored<From>*>(from);
  std::size_t i = 0;
  if constexpr (kHasVectors<To> && kHasVectors<From>) {
    const std::size_t lanes = hn::Lanes(DFloat{});
#pragma GCC unroll 2
    for (; i + lanes <= count; i += lanes) store(load(in + i), out + i);
  }
#if HWY_TARGET == HWY_AVX2
  if constexpr ((kHasVectors<From> ||
                 std::is_same_v<From, double>)&&std::is_same_v<To, std::int64_t>)
    i = truncate_to_int64(out, in, count);
#endif
  for (; i < count; ++i) {
    if constexpr (std::is_same_v<To, BFloat16>) {
      out[i] = to_bfloat16(cast<float>(in[i]));
    } else {
      out[i] = cast<To>(cast<From>(in[i]));
    }
  }
}

template <typename T>
bool all_within(const void* values, std::size_t count, const Element& least,
                const Element& most) noexcept {
  // A loop that never ends early is vectorized, and best with a flag as wide as the values.
  using Flag = hwy::UnsignedFromSize<sizeof(T)>;
  const T low = least.as<T>();
  const T high = most.as<T>();
  Flag within = 1;
  for (const T value : std::span(static_cast<const T*>(values), count))
    within &= static_cast<Flag>((value >= low) & (value <= high));
  return within != 0;
}

}  // namespace

Converter vector_converter(DType to, DType from) {
  return visit_dtype(to, [from]<typename To>(To) {
    return visit_dtype(from, []<typename From>(From) -> Converter {
      if constexpr (!std::is_same_v<To, From> &&
                    (kIsTuned<To, From> || kIsTuned<From, To> ||
                     (std::is_same_v<To, BFloat16> && kIsCommon<From>) ||
                     (HWY_TARGET == HWY_AVX2 && std::is_same_v<To, std::int64_t> &&
                      kHasVectors<From>)))
        return convert<To, From>;
      return nullptr;
    });
  });
}

RangeTest range_test(DType dtype) {
  return visit_dtype(dtype, []<typename T>(T) -> RangeTest {
    if constexpr (std::is_floating_point_v<T> || (std::is_unsigned_v<T> && !kIsOneOf<T, bool>))
      return all_within<T>;
    return nullptr;
  });
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(vector_converter);
HWY_EXPORT(range_test);

RangeTest find_range_test(DType dtype) { return HWY_DYNAMIC_DISPATCH(range_test)(dtype); }

Converter find_vector_converter(DType to, DType from) {
  return HWY_DYNAMIC_DISPATCH(vector_converter)(to, from);
}

}  // namespace tensord::ops
#endif
