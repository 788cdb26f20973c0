#include "python/src/argument.h"

#include <numeric>

#include "python/src/exports.h"
#include "python/src/plain_array.h"

namespace tensord::python {
namespace {

using Use = Argument::Use;

// A description of the value or of a copy, or a number. Only an array is ever to be copied.
nb::object describe(nb::handle value, DType dtype, Use use, bool copy) {
  constexpr const char* kModule = "tensord._arrays";
  const char* const name = to_string(dtype).data();
  // A list of slices takes the dtype if its numbers are of a kind that will do.
  if (use == Use::kSlices && !copy)
    return package_attribute(kModule, "describe")(value, name, true);
  if (use == Use::kIndex && !copy) return package_attribute(kModule, "describe_index")(value);
  const char* const word = use == Use::kInPlace       ? "in place"
                           : use == Use::kInNewTensor ? "new"
                                                      : "stored";
  return package_attribute(kModule, "describe_operand")(value, name, word, copy);
}

}  // namespace

Argument::Argument(nb::handle value, const Tensor& tensor, Use use)
    : operand_(convert(value, tensor, use)) {}

Argument::Argument(nb::handle value, const char* describer, nb::handle detail)
    : operand_(convert(value, describer, detail)) {}

Argument::Argument(nb::handle description) : operand_(adopt_any(description)) {}

Operand Argument::convert(nb::handle value, const Tensor& tensor, Use use) {
  if (use != Use::kIndex && use != Use::kSlices) {
    if (const auto scalar = try_scalar(value)) return *scalar;
  }
  if (nb::isinstance<Tensor>(value)) return to_tensor(value, "the operand");

  std::optional<ArrayView> array = plain_array(value, owner_);
  if (!array) {
    const nb::object description = describe(value, tensor.dtype(), use, false);
    if (const auto scalar = try_scalar(description)) return *scalar;
    array = adopt(description);
  }
  // The library finds overlap by address, which another mapping of the same storage would hide.
  const Export* const source = Export::containing(array->data);
  if (source != nullptr && source->storage().shares_storage(tensor) &&
      source->data() != tensor.storage().data_ptr()) {
    return adopt(describe(value, tensor.dtype(), use, true));
  }
  return std::move(*array);
}

Operand Argument::convert(nb::handle value, const char* describer, nb::handle detail) {
  if (std::optional<ArrayView> array = plain_array(value, owner_)) {
    numel_ =
        std::reduce(array->shape.begin(), array->shape.end(), std::int64_t{1}, std::multiplies());
    return std::move(*array);
  }
  return adopt_any(package_attribute("tensord._arrays", describer)(value, detail));
}

Operand Argument::adopt_any(nb::handle description) {
  if (nb::isinstance<Tensor>(description)) return to_tensor(description, "the source");
  return adopt(description);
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

NamedArguments::NamedArguments(const nb::dict& tensors) {
  for (const auto& [key, value] : tensors) {
    const Argument& source = sources_.emplace_back(value, "describe_member", key);
    members_.emplace_back(to_text(key, "each key"), source.get());
    numel_ += std::min<std::int64_t>(source.numel(), INT32_MAX);
  }
}

}  // namespace tensord::python
