// Views, and the methods that copy only if they must.
#include "python/src/bridge.h"

namespace tensord::python {
namespace {

nb::tuple as_tuple(const std::vector<Tensor>& tensors) {
  nb::list items;
  for (const Tensor& tensor : tensors) items.append(tensor);
  return nb::tuple(items);
}

// For what may copy. It keeps the GIL if it turns out to be a view.
template <typename Method>
Tensor maybe_copy(const Tensor& self, bool is_view, const Method& method) {
  return call(is_view ? Work::kShort : Work::kLong,
              [&method, held = self] { return method(held); });
}

}  // namespace

void bind_views(TensorClass& tensor) {
  using Self = const Tensor&;
  using Handle = nb::handle;
  tensor
      .def(
          "select",
          [](Self self, Handle dim, Handle index) {
            return self.select(to_integer(dim, "dim"), to_integer(index, "index"));
          },
          any("dim"), any("index"), "A view of one index of a dimension, without that dimension.")
      .def(
          "narrow",
          [](Self self, Handle dim, Handle start, Handle length) {
            return self.narrow(to_integer(dim, "dim"), to_integer(start, "start"),
                               to_integer(length, "length"));
          },
          any("dim"), any("start"), any("length"), "A view of a range of one dimension.")
      .def(
          "transpose",
          [](Self self, Handle a, Handle b) {
            return self.transpose(to_integer(a, "dim0"), to_integer(b, "dim1"));
          },
          any("dim0"), any("dim1"), "A view with two dimensions swapped.")
      .def(
          "t", [](const Tensor& self) { return self.t(); },
          "A transposed view of a tensor of up to two dimensions.")
      .def(
          "permute",
          [](Self self, const nb::args& dims) {
            return self.permute(to_integers(dims, "each dimension"));
          },
          "A view with the dimensions in that order.")
      .def(
          "expand",
          [](Self self, const nb::args& shape) {
            return self.expand(to_integers(shape, "each size"));
          },
          "A view that repeats dimensions of size 1. A size of -1 stays as it is.")
      .def(
          "expand_as",
          [](Self self, Handle other) {
            if (!nb::hasattr(other, "shape")) raise_wrong_type("other", "a tensor", other);
            return self.expand(to_integers(Handle(other.attr("shape")), "each size"));
          },
          any("other"), "expand(other.shape)")
      .def(
          "squeeze",
          [](Self self, Handle dim) {
            return self.squeeze(dim.is_none() ? std::nullopt
                                              : std::optional(to_integer(dim, "dim")));
          },
          any("dim") = nb::none(), "A view without the dimensions of size 1, or without that one.")
      .def(
          "unsqueeze", [](Self self, Handle dim) { return self.unsqueeze(to_integer(dim, "dim")); },
          any("dim"), "A view with a new dimension of size 1.")
      .def(
          "chunk",
          [](Self self, Handle chunks, Handle dim) {
            return as_tuple(self.chunk(to_integer(chunks, "chunks"), to_integer(dim, "dim")));
          },
          any("chunks"), any("dim") = 0, "Up to that many views, of equal size but for the last.")
      .def(
          "split",
          [](Self self, Handle size, Handle dim) {
            const std::int64_t along = to_integer(dim, "dim");
            return as_tuple(PySequence_Check(size.ptr()) != 0
                                ? self.split_with_sizes(to_integers(size, "each size"), along)
                                : self.split(to_integer(size, "split_size"), along));
          },
          any("split_size"), any("dim") = 0, "Views of that size, or of each of those sizes.")
      .def(
          "as_strided",
          [](Self self, Handle shape, Handle strides, Handle offset) {
            return self.as_strided(
                to_integers(shape, "each size"), to_integers(strides, "each stride"),
                offset.is_none() ? std::nullopt
                                 : std::optional(to_integer(offset, "storage_offset")));
          },
          any("size"), any("stride"), any("storage_offset") = nb::none(),
          "A view with any layout within the storage.")
      .def(
          "resize_",
          [](nb::pointer_and_handle<Tensor> self, const nb::args& shape) {
            self.p->resize_(to_integers(shape, "each size"));
            return nb::borrow(self.h);
          },
          "Makes this handle alone a contiguous view of that shape, which must fit in the storage.")
      .def(
          "reshape",
          [](Self self, const nb::args& sizes) {
            const Shape shape = to_integers(sizes, "each size");
            return maybe_copy(self, self.is_contiguous(),
                              [&](Self held) { return held.reshape(shape); });
          },
          "The same elements in that shape: a view if possible, else an unnamed copy.")
      .def(
          "flatten",
          [](Self self, Handle start_dim, Handle end_dim) {
            const std::int64_t first = to_integer(start_dim, "start_dim");
            const std::int64_t last = to_integer(end_dim, "end_dim");
            return maybe_copy(self, self.is_contiguous(),
                              [&](Self held) { return held.flatten(first, last); });
          },
          any("start_dim") = 0, any("end_dim") = -1, "A reshape that merges those dimensions.")
      .def(
          "clone",
          [](Self self) { return maybe_copy(self, false, [](Self held) { return held.clone(); }); },
          "A contiguous, unnamed copy in the same store.")
      .def("_converted",
           [](Self self, Handle device_name, Handle dtype_name) {
             const Device device(to_text(device_name, "device"));
             const DType dtype = to_dtype(dtype_name);
             return maybe_copy(self, false, [&](Self held) { return held.to(device, dtype); });
           })
      .def("_view_shape",
           [](Self self, const nb::args& shape) {
             return self.view(to_integers(shape, "each size"));
           })
      .def("_view_dtype", [](Self self, Handle name) {
        return self.view_dtype(parse_dtype(to_text(name, "dtype")));
      });
}

}  // namespace tensord::python
