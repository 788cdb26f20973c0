// Kernels for the cheapest formulas on elements that lie apart. Gathering such elements for a
// vector kernel, and scattering its results, takes longer than computing them one by one.
#include "ops/kernels/element_math.h"
#include "ops/kernels/kernel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/strided_kernels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {
namespace {

// It rounds as the vector kernels do. An integer T is unsigned, so that it wraps.
template <Formula kFormula, typename T>
HWY_INLINE T one_result(T a, T b, T p) {
  constexpr bool kFuses = std::is_floating_point_v<T> && HWY_NATIVE_FMA != 0;
  if constexpr (kFormula == Formula::kAdd) {
    return a + b;
  } else if constexpr (kFormula == Formula::kSub) {
    return a - b;
  } else if constexpr (kFormula == Formula::kMul) {
    return a * b;
  } else if constexpr (kFuses) {
    return std::fma(kFormula == Formula::kAddScaled ? p : -p, b, a);
  } else {
    return kFormula == Formula::kAddScaled ? a + p * b : a - p * b;
  }
}

template <Formula kFormula, typename T>
void one_by_one(const Block& block) noexcept {
  const T p = block.parameters->values[0].as<T>();
  Block at = block;
#pragma GCC unroll 4
  for (; at.rows > 0; --at.rows, at.skip_row()) {
    *static_cast<T*>(at.out) =
        one_result<kFormula>(*static_cast<const T*>(at.in[0]), *static_cast<const T*>(at.in[1]), p);
  }
}

template <typename T>
Kernel one_by_one_kernel(Formula formula) {
  switch (formula) {
    case Formula::kAdd: return one_by_one<Formula::kAdd, T>;
    case Formula::kSub: return one_by_one<Formula::kSub, T>;
    case Formula::kMul: return one_by_one<Formula::kMul, T>;
    case Formula::kAddScaled: return one_by_one<Formula::kAddScaled, T>;
    case Formula::kSubScaled: return one_by_one<Formula::kSubScaled, T>;
    default: return nullptr;
  }
}

}  // namespace

Kernel strided_kernel(Formula formula, DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return one_by_one_kernel<float>(formula);
    case DType::kFloat64: return one_by_one_kernel<double>(formula);
    case DType::kInt32:
    case DType::kUInt32: return one_by_one_kernel<std::uint32_t>(formula);
    case DType::kInt64:
    case DType::kUInt64: return one_by_one_kernel<std::uint64_t>(formula);
    default: return nullptr;
  }
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(strided_kernel);

Kernel find_strided_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(strided_kernel)(formula, dtype);
}

}  // namespace tensord::ops
#endif
