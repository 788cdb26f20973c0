// Kernels for complex numbers.
#include "ops/kernels/element_loop-inl.h"
#include "ops/kernels/formulas.h"

namespace tensord::ops {
namespace {

template <typename T>
Kernel complex_kernel(Formula formula) {
  return formulas::complex<T, Kernel>(formula, HWY_NAMESPACE::PerElement<T>());
}

}  // namespace

Kernel find_complex_kernel(Formula formula, DType dtype) {
  return dtype == DType::kComplex64 ? complex_kernel<std::complex<float>>(formula)
                                    : complex_kernel<std::complex<double>>(formula);
}

}  // namespace tensord::ops
