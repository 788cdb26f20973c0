#pragma once

#include <list>

#include "client/table/batch.h"
#include "python/src/argument.h"

namespace tensord::python {

// A dict of Python's columns as a Batch. It keeps their memory alive, and must be destroyed with
// the GIL held.
class TableInput {
 public:
  // `keys` are those of the fields. It refuses by field whatever does not fit them.
  TableInput(std::span<const Field> fields, std::span<const nb::object> keys, nb::handle columns);

  const internal::Batch& batch() const noexcept { return batch_; }

  // Of appending it.
  Work work() const noexcept;

 private:
  void add_column(std::size_t field, nb::handle column);
  void add_chunks(std::size_t field, nb::handle chunks);
  void add_row(std::size_t field, nb::handle row);
  void add_text(std::size_t field, nb::handle row);
  bool try_add_as_it_is(std::size_t field, nb::handle value, std::size_t leading_dims);
  std::optional<ArrayView> try_numbers(nb::handle list);
  const Operand& operand_of(nb::handle value);

  internal::Batch batch_;
  std::vector<nb::object> kept_;
  std::list<Argument> arguments_;
};

}  // namespace tensord::python
