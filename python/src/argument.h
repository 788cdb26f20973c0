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

  // For work_on(). It is large unless this is an ordinary array for a new tensor.
  std::int64_t numel() const noexcept { return numel_; }

 private:
  Operand convert(nb::handle value, const Tensor& tensor, Use use);
  Operand convert(nb::handle value, const char* describer, nb::handle detail);
  Operand adopt_any(nb::handle description);
  ArrayView adopt(nb::handle description);

  nb::object owner_;
  std::int64_t numel_ = INT32_MAX;
  Operand operand_;
};

// The members of a bundle or a message, from a dict.
class NamedArguments {
 public:
  explicit NamedArguments(const nb::dict& tensors);

  const std::vector<std::pair<std::string, Operand>>& get() const noexcept { return members_; }
  std::int64_t numel() const noexcept { return numel_; }

 private:
  std::vector<Argument> sources_;
  std::vector<std::pair<std::string, Operand>> members_;
  std::int64_t numel_ = 0;
};

}  // namespace tensord::python
