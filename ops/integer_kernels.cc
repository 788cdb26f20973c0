// Kernels for integers and bool, and those that only move bytes.
#include <algorithm>

#include "ops/element_math.h"
#include "ops/kernel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/integer_kernels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
#include "ops/element_loop-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {
namespace {

// Wrapping arithmetic is the same with and without a sign, so both share these.
template <typename T>
Kernel wrapping_kernel(Formula formula) {
  using math::add, math::mul, math::sub;
  switch (formula) {
    case Formula::kAdd: return per_element<T, 2>([](T a, T b) { return add(a, b); });
    case Formula::kSub: return per_element<T, 2>([](T a, T b) { return sub(a, b); });
    case Formula::kAddScaled:
      return per_element<T, 2>([](T a, T b, T p) { return add(a, mul(p, b)); });
    case Formula::kSubScaled:
      return per_element<T, 2>([](T a, T b, T p) { return sub(a, mul(p, b)); });
    case Formula::kMul: return per_element<T, 2>([](T a, T b) { return mul(a, b); });
    case Formula::kNeg: return per_element<T, 1>([](T a) { return sub(T{0}, a); });
    case Formula::kSquare: return per_element<T, 1>([](T a) { return mul(a, a); });
    case Formula::kAddcmul:
      return per_element<T, 3>([](T a, T b, T c, T p) { return add(a, mul(p, mul(b, c))); });
    default: return nullptr;
  }
}

template <typename T>
Kernel integer_kernel_of(Formula formula) {
  switch (formula) {
    case Formula::kDivTrunc:
      return per_element<T, 2>([](T a, T b) { return math::div_trunc(a, b); });
    case Formula::kDivFloor:
      return per_element<T, 2>([](T a, T b) { return math::div_floor(a, b); });
    case Formula::kPow: return per_element<T, 2>([](T a, T b) { return math::pow(a, b); });
    case Formula::kAbs:
      return per_element<T, 1>(
          [](T a) { return a > 0 || std::is_unsigned_v<T> ? a : math::sub(T{0}, a); });
    case Formula::kMax: return per_element<T, 2>([](T a, T b) { return std::max(a, b); });
    case Formula::kMin: return per_element<T, 2>([](T a, T b) { return std::min(a, b); });
    case Formula::kClamp:
      return per_element<T, 3>([](T a, T b, T c) { return std::min(std::max(a, b), c); });
    default: return wrapping_kernel<std::make_unsigned_t<T>>(formula);
  }
}

Kernel bool_kernel(Formula formula) {
  using T = Stored<bool>;
  switch (formula) {
    case Formula::kAdd:
    case Formula::kMax: return per_element<T, 2>([](T a, T b) { return (a | b) != 0; });
    case Formula::kAddScaled:
      return per_element<T, 2>([](T a, T b, T p) { return (a | (p != 0 ? b : 0)) != 0; });
    case Formula::kMul:
    case Formula::kMin: return per_element<T, 2>([](T a, T b) { return std::min(a, b) != 0; });
    default: return nullptr;
  }
}

template <typename T>
void masked_fill(const Block& block) noexcept {
  auto* const out = static_cast<T*>(block.out);
  const auto* const in = static_cast<const T*>(block.in[0]);
  const auto* const mask = static_cast<const Stored<bool>*>(block.in[1]);
  const T value = block.parameters->values[0].as<T>();
  for (std::size_t i = 0, count = block.count; i < count; ++i) {
    const T kept = in[i];
    out[i] = mask[i] != 0 ? value : kept;
  }
}

template <typename T>
void fill(const Block& block) noexcept {
  std::fill_n(static_cast<T*>(block.out), block.count, block.parameters->values[0].as<T>());
}

}  // namespace

Kernel integer_kernel(Formula formula, DType dtype) {
  return visit_dtype(dtype, [formula]<typename T>(T) -> Kernel {
    if constexpr (std::is_same_v<T, bool>) {
      return bool_kernel(formula);
    } else if constexpr (std::is_integral_v<T>) {
      return integer_kernel_of<T>(formula);
    } else {
      return nullptr;
    }
  });
}

Kernel masked_fill_kernel(std::size_t element_bytes) {
  return visit_width(element_bytes, []<typename T>(T) -> Kernel { return masked_fill<T>; });
}

Kernel fill_kernel(std::size_t element_bytes) {
  return visit_width(element_bytes, []<typename T>(T) -> Kernel { return fill<T>; });
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(integer_kernel);
HWY_EXPORT(masked_fill_kernel);
HWY_EXPORT(fill_kernel);

Kernel find_integer_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(integer_kernel)(formula, dtype);
}

Kernel find_masked_fill_kernel(std::size_t element_bytes) {
  return HWY_DYNAMIC_DISPATCH(masked_fill_kernel)(element_bytes);
}

Kernel find_fill_kernel(std::size_t element_bytes) {
  return HWY_DYNAMIC_DISPATCH(fill_kernel)(element_bytes);
}

}  // namespace tensord::ops
#endif
