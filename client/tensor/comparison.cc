#include "client/tensor/comparison.h"

#include "client/tensor/operands.h"

namespace tensord::internal {

void compare(const Comparison& comparison, std::byte* out) {
  const Operand first(comparison.left);
  Operands operands;
  const ops::View left = operands.add_array(first, "tensor");
  const ops::Operand right = operands.add(comparison.right);
  const shm::LockSet locks = operands.lock();
  ops::compare(comparison.relation, left, right, out);
}

}  // namespace tensord::internal
