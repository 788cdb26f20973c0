// What each Formula makes of single elements, for the CPU's kernels and the GPU's alike.
//
// Each function here calls `use(Inputs<N>(), function)` and returns the result, or an empty one if
// the formula has no meaning for the type. The function takes N inputs, and may take the parameter
// p after them. For the real types the CPU has vector twins, in float_kernels.cc.
#pragma once

#include <algorithm>
#include <complex>

#include "ops/kernels/element_math.h"
#include "ops/kernels/kernel.h"

namespace tensord::ops::formulas {

template <std::size_t kCount>
using Inputs = std::integral_constant<std::size_t, kCount>;

template <typename Function, typename T, typename... Values>
TENSORD_ELEMENTWISE auto call(const Function& function, T p, Values... inputs) {
  if constexpr (std::is_invocable_v<Function, Values...>) {
    return function(inputs...);
  } else {
    return function(inputs..., p);
  }
}

// T is Stored<bool>.
template <typename T, typename Result, typename Use>
TENSORD_ELEMENTWISE Result boolean(Formula formula, const Use& use) {
  switch (formula) {
    case Formula::kAdd:
    case Formula::kMax: return use(Inputs<2>(), [](T a, T b) { return (a | b) != 0; });
    case Formula::kAddScaled:
      return use(Inputs<2>(), [](T a, T b, T p) { return (a | (p != 0 ? b : 0)) != 0; });
    case Formula::kMul:
    case Formula::kMin: return use(Inputs<2>(), [](T a, T b) { return std::min(a, b) != 0; });
    default: return {};
  }
}

template <typename T, typename Result, typename Use>
TENSORD_ELEMENTWISE Result integer(Formula formula, const Use& use) {
  using math::add, math::mul, math::sub;
  switch (formula) {
    case Formula::kAdd: return use(Inputs<2>(), [](T a, T b) { return add(a, b); });
    case Formula::kSub: return use(Inputs<2>(), [](T a, T b) { return sub(a, b); });
    case Formula::kAddScaled:
      return use(Inputs<2>(), [](T a, T b, T p) { return add(a, mul(p, b)); });
    case Formula::kSubScaled:
      return use(Inputs<2>(), [](T a, T b, T p) { return sub(a, mul(p, b)); });
    case Formula::kMul: return use(Inputs<2>(), [](T a, T b) { return mul(a, b); });
    case Formula::kDivTrunc:
      return use(Inputs<2>(), [](T a, T b) { return math::div_trunc(a, b); });
    case Formula::kDivFloor:
      return use(Inputs<2>(), [](T a, T b) { return math::div_floor(a, b); });
    case Formula::kNeg: return use(Inputs<1>(), [](T a) { return sub(T{0}, a); });
    case Formula::kAbs:
      return use(Inputs<1>(),
                 [](T a) { return a > 0 || std::is_unsigned_v<T> ? a : sub(T{0}, a); });
    case Formula::kPow: return use(Inputs<2>(), [](T a, T b) { return math::pow(a, b); });
    case Formula::kSquare: return use(Inputs<1>(), [](T a) { return mul(a, a); });
    case Formula::kMax: return use(Inputs<2>(), [](T a, T b) { return std::max(a, b); });
    case Formula::kMin: return use(Inputs<2>(), [](T a, T b) { return std::min(a, b); });
    case Formula::kClamp:
      return use(Inputs<3>(), [](T a, T b, T c) { return std::min(std::max(a, b), c); });
    case Formula::kAddcmul:
      return use(Inputs<3>(), [](T a, T b, T c, T p) { return add(a, mul(p, mul(b, c))); });
    default: return {};
  }
}

// For elements that are stored as S, and computed as T.
template <typename S, typename T, typename Result, typename Use>
TENSORD_ELEMENTWISE Result real(Formula formula, const Use& use) {
  using math::max, math::min;
  switch (formula) {
    case Formula::kAdd: return use(Inputs<2>(), [](T a, T b) { return a + b; });
    case Formula::kSub: return use(Inputs<2>(), [](T a, T b) { return a - b; });
    case Formula::kAddScaled:
      return use(Inputs<2>(), [](T a, T b, T p) { return std::fma(p, b, a); });
    case Formula::kSubScaled:
      return use(Inputs<2>(), [](T a, T b, T p) { return std::fma(-p, b, a); });
    case Formula::kMul: return use(Inputs<2>(), [](T a, T b) { return a * b; });
    case Formula::kDiv: return use(Inputs<2>(), [](T a, T b) { return a / b; });
    case Formula::kDivTrunc:
      return use(Inputs<2>(), [](T a, T b) { return math::div_trunc_as<S>(a, b); });
    case Formula::kDivFloor:
      return use(Inputs<2>(), [](T a, T b) { return math::div_floor(a, b); });
    case Formula::kNeg: return use(Inputs<1>(), [](T a) { return -a; });
    case Formula::kAbs: return use(Inputs<1>(), [](T a) { return std::fabs(a); });
    case Formula::kSqrt: return use(Inputs<1>(), [](T a) { return std::sqrt(a); });
    case Formula::kRsqrt: return use(Inputs<1>(), [](T a) { return 1 / std::sqrt(a); });
    case Formula::kExp: return use(Inputs<1>(), [](T a) { return std::exp(a); });
    case Formula::kLog: return use(Inputs<1>(), [](T a) { return std::log(a); });
    case Formula::kPow: return use(Inputs<2>(), [](T a, T b) { return std::pow(a, b); });
    case Formula::kSquare: return use(Inputs<1>(), [](T a) { return a * a; });
    case Formula::kCube: return use(Inputs<1>(), [](T a) { return a * a * a; });
    case Formula::kReciprocal: return use(Inputs<1>(), [](T a) { return 1 / a; });
    case Formula::kInverseSquare: return use(Inputs<1>(), [](T a) { return 1 / (a * a); });
    case Formula::kMax: return use(Inputs<2>(), [](T a, T b) { return max(a, b); });
    case Formula::kMin: return use(Inputs<2>(), [](T a, T b) { return min(a, b); });
    case Formula::kClamp: return use(Inputs<3>(), [](T a, T b, T c) { return min(max(a, b), c); });
    case Formula::kLerp:
      return use(Inputs<3>(), [](T a, T b, T c) {
        return std::fabs(c) < T{0.5} ? std::fma(c, b - a, a) : std::fma(c - 1, b - a, b);
      });
    case Formula::kAddcmul:
      return use(Inputs<3>(), [](T a, T b, T c, T p) { return std::fma(p * b, c, a); });
    case Formula::kAddcdiv:
      return use(Inputs<3>(), [](T a, T b, T c, T p) { return a + p * b / c; });
    default: return {};
  }
}

// T is std::complex or CUDA's, whose functions are found by their argument.
template <typename T, typename Result, typename Use>
TENSORD_ELEMENTWISE Result complex(Formula formula, const Use& use) {
  using math::times;
  switch (formula) {
    case Formula::kAdd: return use(Inputs<2>(), [](T a, T b) { return a + b; });
    case Formula::kSub: return use(Inputs<2>(), [](T a, T b) { return a - b; });
    case Formula::kAddScaled:
      return use(Inputs<2>(), [](T a, T b, T p) { return a + times(p, b); });
    case Formula::kSubScaled:
      return use(Inputs<2>(), [](T a, T b, T p) { return a - times(p, b); });
    case Formula::kMul: return use(Inputs<2>(), [](T a, T b) { return times(a, b); });
    case Formula::kDiv: return use(Inputs<2>(), [](T a, T b) { return a / b; });
    case Formula::kNeg: return use(Inputs<1>(), [](T a) { return -a; });
    case Formula::kSqrt: return use(Inputs<1>(), [](T a) { return sqrt(a); });
    case Formula::kRsqrt: return use(Inputs<1>(), [](T a) { return T{1} / sqrt(a); });
    case Formula::kExp: return use(Inputs<1>(), [](T a) { return exp(a); });
    case Formula::kLog: return use(Inputs<1>(), [](T a) { return log(a); });
    case Formula::kPow:
      return use(Inputs<2>(), [](T a, T b) { return b == T{} ? T{1} : pow(a, b); });
    case Formula::kSquare: return use(Inputs<1>(), [](T a) { return times(a, a); });
    case Formula::kCube: return use(Inputs<1>(), [](T a) { return times(times(a, a), a); });
    case Formula::kReciprocal: return use(Inputs<1>(), [](T a) { return T{1} / a; });
    case Formula::kInverseSquare: return use(Inputs<1>(), [](T a) { return T{1} / times(a, a); });
    case Formula::kLerp:
      return use(Inputs<3>(), [](T a, T b, T c) {
        return norm(c) < typename T::value_type{0.25} ? a + times(c, b - a)
                                                      : b - times(b - a, T{1} - c);
      });
    case Formula::kAddcmul:
      return use(Inputs<3>(), [](T a, T b, T c, T p) { return a + times(times(p, b), c); });
    case Formula::kAddcdiv:
      return use(Inputs<3>(), [](T a, T b, T c, T p) { return a + times(p, b) / c; });
    default: return {};
  }
}

}  // namespace tensord::ops::formulas
