// Comparing a Tensor's elements. It is exported for the Python package, and is no part of the
// public interface.
#pragma once

#include <tensord/tensor.h>

#include "ops/compare.h"

namespace tensord::internal {

// ops::compare(), which says what the operands must be, under their read locks.
TENSORD_API void compare(ops::Relation relation, const Tensor& a, const Operand& b, std::byte* out);

}  // namespace tensord::internal
