// Kernels that compare two inputs of one type, and write bools.
#pragma once

#include "ops/compare.h"
#include "ops/kernels/kernel.h"

namespace tensord::ops {

// For the relations up to kLessOrEqual, on bool, the integers, bfloat16, float32 and float64.
Kernel find_comparison_kernel(Relation relation, DType dtype);

}  // namespace tensord::ops
