#include "client/tensor/comparison.h"

#include "client/tensor/operands.h"

namespace tensord::internal {

void compare(ops::Relation relation, const Tensor& a, const Operand& b, std::byte* out) {
  const Operand first(a);
  Operands operands;
  const ops::View left = operands.add_array(first, "tensor");
  const ops::Operand right = operands.add(b);
  const shm::LockSet locks = operands.lock();
  ops::compare(relation, left, right, out);
}

}  // namespace tensord::internal
