// A kernel from a function on single elements, for the compiler to vectorise. Highway includes
// this once per instruction set.
#if defined(TENSORD_OPS_ELEMENT_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORD_OPS_ELEMENT_LOOP_INL_H_
#undef TENSORD_OPS_ELEMENT_LOOP_INL_H_
#else
#define TENSORD_OPS_ELEMENT_LOOP_INL_H_
#endif

#include <hwy/highway.h>

#include "ops/kernels/formulas.h"

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {

// Function takes the inputs, and may take the parameter p after them. The last kSingles inputs are
// one value each.
template <typename T, std::size_t kInputs, typename Function, std::size_t kSingles>
void element_loop(const Block& block) noexcept {
  if (block.rows > 1) return row_by_row(element_loop<T, kInputs, Function, kSingles>, block);
  auto* const out = static_cast<T*>(block.out);
  const auto* const a = static_cast<const T*>(block.in[0]);
  [[maybe_unused]] const auto* const b = static_cast<const T*>(block.in[1]);
  [[maybe_unused]] const auto* const c = static_cast<const T*>(block.in[2]);
  constexpr bool kSingleB = kInputs > 1 && kInputs - kSingles < 2;
  constexpr bool kSingleC = kInputs > 2 && kSingles > 0;
  const T p = block.parameters->values[0].as<T>();
  [[maybe_unused]] const T single_b = kSingleB ? *b : p;
  [[maybe_unused]] const T single_c = kSingleC ? *c : p;
  const auto call = [p](auto... inputs) {
    return static_cast<T>(formulas::call(Function{}, p, inputs...));
  };
  const std::size_t count = block.count;
#ifndef __clang__
#pragma GCC ivdep  // `out` may be an input, but never a shifted one.
#endif
  for (std::size_t i = 0; i < count; ++i) {
    if constexpr (kInputs == 1) out[i] = call(a[i]);
    if constexpr (kInputs == 2) out[i] = call(a[i], kSingleB ? single_b : b[i]);
    if constexpr (kInputs == 3)
      out[i] = call(a[i], kSingleB ? single_b : b[i], kSingleC ? single_c : c[i]);
  }
}

template <typename T, std::size_t kInputs, std::size_t kSingles = 0, typename Function>
Kernel per_element(Function /*stateless*/) {
  return element_loop<T, kInputs, Function, kSingles>;
}

// The same, for the functions of formulas.h to call.
template <typename T>
struct PerElement {
  template <std::size_t kInputs, typename Function>
  Kernel operator()(formulas::Inputs<kInputs> /*count*/, Function function) const {
    return per_element<T, kInputs>(function);
  }
};

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
