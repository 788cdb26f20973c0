#include <cstring>

#include "ops/kernels/element_math.h"
#include "ops/kernels/scatter.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/scatter_kernels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
#include "ops/kernels/half_vectors-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {
namespace {

template <Formula kFormula, typename T>
HWY_INLINE T updated(T a, T b, T p) {
  if constexpr (std::is_integral_v<T>) {
    return math::add(a, math::mul(p, b));
  } else if constexpr (kFormula == Formula::kAdd) {
    return a + b;
  } else if constexpr (kIsComplex<T>) {
    return a + math::times(p, b);
  } else {
    return HWY_NATIVE_FMA != 0 ? std::fma(p, b, a) : p * b + a;
  }
}

template <Formula kFormula>
HWY_INLINE BFloat16 updated(BFloat16 a, BFloat16 b, float p) {
  return to_bfloat16(updated<kFormula, float>(from_bfloat16(a), from_bfloat16(b), p));
}

template <Formula kFormula>
HWY_INLINE Float16 updated(Float16 a, Float16 b, float p) {
  return Float16(updated<kFormula, float>(a, b, p));
}

template <Formula kFormula, typename S, typename T>
HWY_INLINE void scatter_line(const Scatter& at, [[maybe_unused]] T p) {
#pragma GCC unroll 2
  for (std::int64_t i = 0, count = std::ssize(at.positions); i < count; ++i) {
    std::byte* const target = at.out + at.positions[i] * at.out_stride;
    const std::byte* const source = at.source + i * at.source_stride;
    if constexpr (kFormula == Formula::kCopy) {
      std::memcpy(target, source, sizeof(S));
    } else if constexpr (std::is_same_v<S, bool>) {
      *target = std::byte{*target != std::byte{} || (p && *source != std::byte{})};
    } else {
      S& element = *reinterpret_cast<S*>(target);
      element = updated<kFormula>(element, *reinterpret_cast<const S*>(source), p);
    }
  }
}

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128

using DFour = hn::Full128<float>;
using DFourShorts = hn::Rebind<std::uint16_t, DFour>;
using DFourHalves = hn::Rebind<hwy::float16_t, DFour>;

template <typename Half>
HWY_INLINE hn::Vec<DFour> load_four(const std::byte* from, std::int64_t stride) {
  auto bits = hn::Zero(DFourShorts{});
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k)
    bits = hn::InsertLane(bits, k, reinterpret_cast<const Half*>(from + k * stride)->bits());
  if constexpr (std::is_same_v<Half, Float16>) {
    return hn::PromoteTo(DFour{}, hn::BitCast(DFourHalves{}, bits));
  } else {
    return hn::BitCast(DFour{},
                       hn::ShiftLeft<16>(hn::PromoteTo(hn::Full128<std::uint32_t>{}, bits)));
  }
}

template <typename Half>
HWY_INLINE void store_four(hn::Vec<DFour> values, std::byte* to, std::int64_t stride) {
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k) {
    std::uint16_t bits = 0;
    if constexpr (std::is_same_v<Half, Float16>) {
      bits = hn::ExtractLane(hn::BitCast(DFourShorts{}, hn::DemoteTo(DFourHalves{}, values)), k);
    } else {
      const auto words = round_to_bfloat16(values);
      bits = hn::ExtractLane(hn::BitCast(hn::Full128<std::uint16_t>{}, words), 2 * k + 1);
    }
    *reinterpret_cast<Half*>(to + k * stride) = Half::from_bits(bits);
  }
}

// Rounding takes longer than all the rest, so four lines share it. Along one line, an index may
// repeat. More lines would push each other out of the cache when their distance is a power of two.
template <Formula kFormula, typename Half>
HWY_INLINE void scatter_four_lines(const Scatter& at, float p) {
  for (std::int64_t i = 0, count = std::ssize(at.positions); i < count; ++i) {
    std::byte* const target = at.out + at.positions[i] * at.out_stride;
    const auto a = load_four<Half>(target, at.out_line_stride);
    const auto b = load_four<Half>(at.source + i * at.source_stride, at.source_line_stride);
    const auto sum = kFormula == Formula::kAdd ? a + b : hn::MulAdd(hn::Set(DFour{}, p), b, a);
    store_four<Half>(sum, target, at.out_line_stride);
  }
}

#endif

template <Formula kFormula, typename S>
void scatter(const Scatter& given) noexcept {
  using T = std::conditional_t<kIsSmallFloat<S>, float, S>;
  Scatter at = given;  // Or each store might have changed it.
  const T p = at.parameters->values[0].as<T>();
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  if constexpr (std::is_same_v<S, Float16> || std::is_same_v<S, BFloat16>) {
    for (; at.lines >= 4; at.skip_lines(4)) scatter_four_lines<kFormula, S>(at, p);
  }
#endif
  for (; at.lines > 0; at.skip_lines(1)) scatter_line<kFormula, S>(at, p);
}

}  // namespace

ScatterKernel scatter_kernel(Formula formula, DType dtype) {
  if (formula == Formula::kCopy) {
    return visit_width(element_size(dtype),
                       []<typename T>(T) -> ScatterKernel { return scatter<Formula::kCopy, T>; });
  }
  return visit_dtype(dtype, [formula]<typename T>(T) -> ScatterKernel {
    // For kAdd, p is 1. Integers wrap alike with and without a sign.
    if constexpr (std::is_same_v<T, bool>) {
      return scatter<Formula::kAddScaled, bool>;
    } else if constexpr (std::is_integral_v<T>) {
      return scatter<Formula::kAddScaled, std::make_unsigned_t<T>>;
    } else if constexpr (sizeof(T) == 1) {
      return nullptr;
    } else {
      return formula == Formula::kAdd ? scatter<Formula::kAdd, T> : scatter<Formula::kAddScaled, T>;
    }
  });
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(scatter_kernel);

ScatterKernel find_scatter_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(scatter_kernel)(formula, dtype);
}

}  // namespace tensord::ops
#endif
