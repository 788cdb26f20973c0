#include "python/src/argument.h"

#include "python/src/exports.h"

namespace tensord::python {

Argument::Argument(nb::handle value, const Tensor& tensor, Use use)
    : operand_(convert(value, tensor, use)) {}

Argument::Argument(nb::handle description)
    : operand_(nb::isinstance<Tensor>(description) ? Operand(to_tensor(description, "the source"))
                                                   : Operand(adopt(description))) {}

Operand Argument::convert(nb::handle value, const Tensor& tensor, Use use) {
  if (const auto scalar = try_scalar(value)) return *scalar;
  if (nb::isinstance<Tensor>(value)) return to_tensor(value, "the operand");

  const nb::object describe = package_attribute("tensord._arrays", "describe_operand");
  const char* const dtype = to_string(tensor.dtype()).data();
  const char* const word = use == Use::kStored    ? "stored"
                           : use == Use::kInPlace ? "in place"
                                                  : "new";
  const nb::object description = describe(value, dtype, word, false);
  if (const auto scalar = try_scalar(description)) return *scalar;
  ArrayView array = adopt(description);
  // The library finds overlap by address, which another mapping of the same storage would hide.
  const Export* const source = Export::containing(array.data);
  if (source != nullptr && source->storage().shares_storage(tensor) &&
      source->data() != tensor.storage().data_ptr()) {
    return adopt(describe(value, dtype, word, true));
  }
  return array;
}

ArrayView Argument::adopt(nb::handle description) {
  owner_ = nb::borrow(description);
  ArrayView array(to_address(nb::cast<std::uintptr_t>(description[1])),
                  parse_dtype(to_text(description[2], "the dtype")),
                  to_integers(nb::handle(description[3]), "the shape"),
                  to_integers(nb::handle(description[4]), "the strides"));
  array.is_cuda = to_flag(description[5]);
  return array;
}

}  // namespace tensord::python
