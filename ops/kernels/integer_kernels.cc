// Kernels for integers and bool, and those that only move bytes.
#include <algorithm>

#include "ops/kernels/formulas.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/integer_kernels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
#include "ops/kernels/element_loop-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {
namespace {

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
      return formulas::boolean<Stored<bool>, Kernel>(formula, PerElement<Stored<bool>>());
    } else if constexpr (std::is_integral_v<T>) {
      return formulas::integer<T, Kernel>(formula, PerElement<T>());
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
