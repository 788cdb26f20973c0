#pragma once

#include "python/src/argument.h"

namespace tensord::python {

// What a new tensor is copied from: anything that tensord._arrays.describe() takes. It keeps that
// memory alive, and must be destroyed with the GIL held.
class Source {
 public:
  // If need be, that function of tensord._arrays describes the value, given the detail too.
  Source(nb::handle value, const char* describe, nb::handle detail);

  const Operand& get() const noexcept { return described_ ? described_->get() : *plain_; }

 private:
  nb::object owner_;
  std::optional<Operand> plain_;
  std::optional<Argument> described_;
};

}  // namespace tensord::python
