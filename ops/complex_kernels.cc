// Kernels for complex numbers.
#include <complex>

#include "ops/element_loop-inl.h"
#include "ops/kernel.h"

namespace tensord::ops {
namespace {

using HWY_NAMESPACE::per_element;

// The textbook product, as in PyTorch. std::complex's calls a library function to mend infinities.
template <typename T>
T times(T a, T b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

template <typename T>
T lerp(T a, T b, T weight) {
  return std::norm(weight) < typename T::value_type{0.25} ? a + times(weight, b - a)
                                                          : b - times(b - a, T{1} - weight);
}

template <typename T>
Kernel complex_kernel(Formula formula) {
  switch (formula) {
    case Formula::kAdd: return per_element<T, 2>([](T a, T b) { return a + b; });
    case Formula::kSub: return per_element<T, 2>([](T a, T b) { return a - b; });
    case Formula::kAddScaled:
      return per_element<T, 2>([](T a, T b, T p) { return a + times(p, b); });
    case Formula::kSubScaled:
      return per_element<T, 2>([](T a, T b, T p) { return a - times(p, b); });
    case Formula::kMul: return per_element<T, 2>([](T a, T b) { return times(a, b); });
    case Formula::kDiv: return per_element<T, 2>([](T a, T b) { return a / b; });
    case Formula::kNeg: return per_element<T, 1>([](T a) { return -a; });
    case Formula::kSqrt: return per_element<T, 1>([](T a) { return std::sqrt(a); });
    case Formula::kRsqrt: return per_element<T, 1>([](T a) { return T{1} / std::sqrt(a); });
    case Formula::kExp: return per_element<T, 1>([](T a) { return std::exp(a); });
    case Formula::kLog: return per_element<T, 1>([](T a) { return std::log(a); });
    case Formula::kPow:
      return per_element<T, 2>([](T a, T b) { return b == T{} ? T{1} : std::pow(a, b); });
    case Formula::kSquare: return per_element<T, 1>([](T a) { return times(a, a); });
    case Formula::kCube: return per_element<T, 1>([](T a) { return times(times(a, a), a); });
    case Formula::kReciprocal: return per_element<T, 1>([](T a) { return T{1} / a; });
    case Formula::kInverseSquare: return per_element<T, 1>([](T a) { return T{1} / times(a, a); });
    case Formula::kLerp: return per_element<T, 3>([](T a, T b, T c) { return lerp(a, b, c); });
    case Formula::kAddcmul:
      return per_element<T, 3>([](T a, T b, T c, T p) { return a + times(times(p, b), c); });
    case Formula::kAddcdiv:
      return per_element<T, 3>([](T a, T b, T c, T p) { return a + times(p, b) / c; });
    default: return nullptr;
  }
}

}  // namespace

Kernel find_complex_kernel(Formula formula, DType dtype) {
  return dtype == DType::kComplex64 ? complex_kernel<std::complex<float>>(formula)
                                    : complex_kernel<std::complex<double>>(formula);
}

}  // namespace tensord::ops
