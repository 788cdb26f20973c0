#pragma once

#include "python/src/bridge.h"

namespace tensord::python {

// A Python object as an operand: a number, one of our tensors, or anything that tensord._arrays can
// describe. It keeps that memory alive, and must be destroyed with the GIL held.
class Argument {
 public:
  // What an op does with the operand, which decides the dtype of a list.
  enum class Use { kStored, kInPlace, kInNewTensor, kIndex, kSlices };

  // For an op on `tensor`.
  Argument(nb::handle value, const Tensor& tensor, Use use);

  // For a new tensor. If need be, that function of tensord._arrays describes the value, given the
  // detail too.
  Argument(nb::handle value, const char* describer, nb::handle detail);

  // From what tensord._arrays.describe() returned.
  explicit Argument(nb::handle description);

  const Operand& get() const noexcept { return operand_; }

 private:
  Operand convert(nb::handle value, const Tensor& tensor, Use use);
  Operand convert(nb::handle value, const char* describer, nb::handle detail);
  Operand adopt_any(nb::handle description);
  ArrayView adopt(nb::handle description);

  nb::object owner_;
  Operand operand_;
};

}  // namespace tensord::python
