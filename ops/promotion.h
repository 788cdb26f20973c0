#pragma once

#include <initializer_list>

#include "ops/ops.h"

namespace tensord::ops {

// torch.result_type. Tensors with dimensions outrank 0-d tensors, which outrank scalars: a lower
// rank matters only where it is of a higher kind.
DType result_type(std::initializer_list<const Operand*> operands);

}  // namespace tensord::ops
