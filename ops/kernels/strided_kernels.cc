// Kernels for the cheapest formulas on elements or short rows that lie apart. Gathering such
// elements for a vector kernel, and scattering its results, takes longer than computing them one by
// one.
#include <cstring>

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

// In steps of 16 bytes, which the compiler makes one instruction each, and then one by one.
template <Formula kFormula, typename T, bool kSingle>
void short_rows(const Block& block) noexcept {
  constexpr std::size_t kStep = 16 / sizeof(T);
  const T p = block.parameters->values[0].as<T>();
  for (Block row = block; row.rows > 0; --row.rows, row.skip_row()) {
    auto* const out = static_cast<T*>(row.out);
    const auto* const a = static_cast<const T*>(row.in[0]);
    const auto* const b = static_cast<const T*>(row.in[1]);
    const auto result = [&](std::size_t i)
                            HWY_ATTR { return one_result<kFormula>(a[i], b[kSingle ? 0 : i], p); };
    std::size_t i = 0;
    for (; i + kStep <= row.count; i += kStep) {
      std::array<T, kStep> results;  // NOLINT(*-member-init): all are set
      for (std::size_t k = 0; k < kStep; ++k) results[k] = result(i + k);
      std::memcpy(out + i, results.data(), sizeof results);
    }
    for (std::size_t k = 0; k < kStep - 1 && i + k < row.count; ++k) out[i + k] = result(i + k);
  }
}

enum class Rows { kOfOneElement, kShort, kShortBesideSingles };

template <Formula kFormula, typename T>
Kernel kernel_for(Rows rows) {
  if (rows == Rows::kOfOneElement) return one_by_one<kFormula, T>;
  return rows == Rows::kShort ? short_rows<kFormula, T, false> : short_rows<kFormula, T, true>;
}

template <typename T>
Kernel kernel_for(Formula formula, Rows rows) {
  switch (formula) {
    case Formula::kAdd: return kernel_for<Formula::kAdd, T>(rows);
    case Formula::kSub: return kernel_for<Formula::kSub, T>(rows);
    case Formula::kMul: return kernel_for<Formula::kMul, T>(rows);
    case Formula::kAddScaled: return kernel_for<Formula::kAddScaled, T>(rows);
    case Formula::kSubScaled: return kernel_for<Formula::kSubScaled, T>(rows);
    default: return nullptr;
  }
}

Kernel kernel_for(Formula formula, DType dtype, Rows rows) {
  switch (dtype) {
    case DType::kFloat32: return kernel_for<float>(formula, rows);
    case DType::kFloat64: return kernel_for<double>(formula, rows);
    case DType::kInt32:
    case DType::kUInt32: return kernel_for<std::uint32_t>(formula, rows);
    case DType::kInt64:
    case DType::kUInt64: return kernel_for<std::uint64_t>(formula, rows);
    default: return nullptr;
  }
}

}  // namespace

Kernel strided_kernel(Formula formula, DType dtype) {
  return kernel_for(formula, dtype, Rows::kOfOneElement);
}

Kernel short_row_kernel(Formula formula, DType dtype, bool is_b_single) {
  return kernel_for(formula, dtype, is_b_single ? Rows::kShortBesideSingles : Rows::kShort);
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(strided_kernel);
HWY_EXPORT(short_row_kernel);

Kernel find_strided_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(strided_kernel)(formula, dtype);
}

Kernel find_short_row_kernel(Formula formula, DType dtype, bool is_b_single) {
  return HWY_DYNAMIC_DISPATCH(short_row_kernel)(formula, dtype, is_b_single);
}

}  // namespace tensord::ops
#endif
