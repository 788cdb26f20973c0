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
  const auto widened = [](BFloat16 x) {
    return std::bit_cast<float>(std::uint32_t{x.bits()} << 16);
  };
  return to_bfloat16(updated<kFormula, float>(widened(a), widened(b), p));
}

template <Formula kFormula>
HWY_INLINE Float16 updated(Float16 a, Float16 b, float p) {
  return Float16(updated<kFormula, float>(a, b, p));
}

template <Formula kFormula, typename S>
void scatter(const Scatter& given) noexcept {
  using T = std::conditional_t<kIsSmallFloat<S>, float, S>;
  const Scatter at = given;  // Or each store might have changed it.
  [[maybe_unused]] const T p = at.parameters->values[0].as<T>();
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
