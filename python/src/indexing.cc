// Basic indexing and assignment, as in PyTorch.
#include "python/src/argument.h"
#include "python/src/autograd.h"

namespace tensord::python {
namespace {

Tensor select(const Tensor& tensor, std::int64_t dim, nb::handle item) {
  // A mask or a list of indices has a shape or a length. So have NumPy's and PyTorch's integers,
  // but theirs is empty.
  if (!PyLong_CheckExact(item.ptr()) &&
      (PyBool_Check(item.ptr()) || nb::isinstance<nb::list>(item) ||
       nb::isinstance<nb::tuple>(item) ||
       (nb::hasattr(item, "ndim") &&
        (!item.attr("ndim").equal(nb::int_(0)) ||
         std::string_view(nb::str(nb::handle(nb::object(item.attr("dtype")))).c_str())
             .ends_with("bool"))))) {
    raise("Unsupported",
          "masks and lists of indices are not views; index t.torch() or t.numpy() instead");
  }
  const std::int64_t index = to_integer(item, "an index");
  const std::int64_t size = tensor.size(dim);
  if (index < -size || index >= size) {
    raise("OutOfRange", "index " + std::to_string(index) +
                            " is out of range for a dimension of size " + std::to_string(size));
  }
  return tensor.select(dim, index);
}

Tensor slice(const Tensor& tensor, std::int64_t dim, nb::handle item) {
  Py_ssize_t start = 0;
  Py_ssize_t stop = 0;
  Py_ssize_t step = 0;
  if (PySlice_Unpack(item.ptr(), &start, &stop, &step) != 0) {
    const nb::python_error error;
    raise(error.matches(PyExc_TypeError) ? "WrongType" : "InvalidArgument",
          nb::str(error.value()).c_str());
  }
  return tensor.slice(dim, start, stop, step);
}

Tensor index(const Tensor& self, nb::handle key) {
  Tensor tensor = self;
  const nb::tuple items =
      nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  std::int64_t unindexed = tensor.dim();
  int ellipses = 0;
  for (const nb::handle item : items) {
    if (item.is(Py_Ellipsis)) {
      ++ellipses;
    } else if (!item.is_none()) {
      --unindexed;
    }
  }
  if (unindexed < 0)
    raise("OutOfRange",
          "too many indices for a tensor of " + std::to_string(tensor.dim()) + " dimensions");
  if (ellipses > 1) raise("OutOfRange", "an index can have only one ellipsis");

  for (std::int64_t dim = 0; const nb::handle item : items) {
    if (item.is(Py_Ellipsis)) {
      dim += unindexed;
    } else if (item.is_none()) {
      tensor = tensor.unsqueeze(dim++);
    } else if (PySlice_Check(item.ptr())) {
      tensor = slice(tensor, dim++, item);
    } else {
      tensor = select(tensor, dim, item);
    }
  }
  return tensor;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.data_ptr() == b.data_ptr() && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.stride() == b.stride() && a.shares_storage(b);
}

void assign(const Tensor& self, nb::handle key, nb::handle value) {
  Tensor target = index(self, key);
  // `t[i] += x` ends by assigning the view that it has just updated to itself.
  if (!target.readonly() && nb::isinstance<Tensor>(value) &&
      is_same_view(target, to_tensor(value, "the value")))
    return;
  const Argument source(value, target, Argument::Use::kStored);
  const std::int64_t rank = nb::hasattr(value, "ndim") ? to_integer(value.attr("ndim"), "ndim") : 0;
  while (target.dim() < rank) target = target.unsqueeze(0);  // Leading sizes of 1 are allowed.
  const bool is_number = try_scalar(value).has_value();
  call(work_on(target),
       [&] { is_number ? target.fill_(source.get()) : target.copy_(source.get()); });
  tell_autograd(target);
}

std::int64_t length(const Tensor& self) {
  if (self.dim() == 0) raise("WrongType", "a tensor without dimensions has no length");
  return self.size(0);
}

}  // namespace

void bind_indexing(TensorClass& tensor) {
  tensor.def("__getitem__", index, any("key"), "A view, by integers, slices, None and an ellipsis.")
      .def("__setitem__", assign, any("key"), any("value"), "fill_ or copy_ on that view.")
      .def("__len__", length)
      .def("_is_same_view", is_same_view);
  // len() then takes the length of a mapping. Older versions of PyTorch unpack an index that has a
  // sequence's, and would read `table[tensor]` as `table[tensor[0], tensor[1]]`.
  reinterpret_cast<PyTypeObject*>(tensor.ptr())->tp_as_sequence->sq_length = nullptr;
}

}  // namespace tensord::python
