// Comparing a Tensor's elements. It is exported for the Python package, and is no part of the
// public interface.
#pragma once

#include <tensord/tensor.h>

#include "ops/compare.h"

namespace tensord::internal {

struct Comparison {
  const Tensor& left;
  ops::Relation relation;
  const Operand& right;
};

// ops::compare(), which says what the operands must be, under their read locks.
TENSORD_API void compare(const Comparison& comparison, std::byte* out);

}  // namespace tensord::internal
