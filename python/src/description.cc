// What a tensor is, and reading its values.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "core/dtypes.h"
#include "python/src/bridge.h"

namespace tensord::python {
namespace {

// Returns visitor(T{}) for one of the dtypes that NumPy lacks.
template <typename Visitor>
auto visit_small_float(DType dtype, const Visitor& visitor) {
  if (dtype == DType::kBFloat16) return visitor(BFloat16{});
  if (is_opaque(dtype)) refuse_opaque(dtype);
  return dtype == DType::kFloat8E5M2 ? visitor(Float8E5M2{}) : visitor(Float8E4M3FN{});
}

template <typename To, typename From>
nb::bytes convert(const nb::bytes& bytes) {
  const std::span from(static_cast<const From*>(bytes.data()), bytes.size() / sizeof(From));
  const std::vector<To> to(from.begin(), from.end());
  return nb::bytes(to.data(), to.size() * sizeof(To));
}

template <typename T>
nb::bytes bytes_as(const Tensor& tensor) {
  const std::vector<T> values = call(work_on(tensor), [bits = tensor.view_dtype(dtype_of<T>())] {
    return bits.template tolist<T>();
  });
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

// Read under the lock, from any device.
nb::bytes row_major_bytes(const Tensor& tensor) {
  switch (element_size(tensor.dtype())) {
    case 1: return bytes_as<std::uint8_t>(tensor);
    case 2: return bytes_as<std::uint16_t>(tensor);
    case 4: return bytes_as<std::uint32_t>(tensor);
    case 8: return bytes_as<std::uint64_t>(tensor);
    default: return bytes_as<std::complex<double>>(tensor);
  }
}

}  // namespace

void bind_description(TensorClass& tensor) {
  tensor
      .def_prop_ro(
          "name",
          [](const Tensor& self) {
            return self.name().empty() ? nb::none() : nb::cast(self.name());
          },
          "The name that it was opened or created by, or None.")
      .def_prop_ro(
          "shape", [](const Tensor& self) { return to_tuple(self.shape()); },
          "The sizes, as a tuple.")
      .def_prop_ro(
          "device", [](const Tensor& self) { return to_string(self.device()); },
          R"(Where the bytes are: "cpu" or "cuda:N".)")
      .def_prop_ro(
          "is_cuda", [](const Tensor& self) { return self.device().is_cuda(); },
          "Whether it is on a GPU.")
      .def_prop_ro("ndim", &Tensor::dim, "The number of dimensions.")
      .def_prop_ro("nbytes", &Tensor::nbytes, "The size of this view's elements.")
      .def_prop_ro("readonly", &Tensor::readonly, "Whether it was opened read-only.")
      .def_prop_ro("atomic", &Tensor::atomic, "Whether a write that fails or dies is undone.")
      .def_prop_ro("_dtype_name", [](const Tensor& self) { return to_string(self.dtype()); })
      .def(
          "size",
          [](const Tensor& self, nb::handle dim) -> nb::object {
            return dim.is_none() ? nb::object(to_tuple(self.shape()))
                                 : nb::int_(self.size(to_integer(dim, "dim")));
          },
          any("dim") = nb::none(), "The shape, or the size of one dimension.")
      .def(
          "stride",
          [](const Tensor& self, nb::handle dim) -> nb::object {
            return dim.is_none() ? nb::object(to_tuple(self.stride()))
                                 : nb::int_(self.stride(to_integer(dim, "dim")));
          },
          any("dim") = nb::none(), "The strides in elements, or that of one dimension.")
      .def("dim", &Tensor::dim, "The number of dimensions.")
      .def("numel", &Tensor::numel, "The number of elements.")
      .def(
          "element_size", [](const Tensor& self) { return element_size(self.dtype()); },
          "The bytes in one element.")
      .def("storage_offset", &Tensor::storage_offset,
           "How many elements of the storage precede the first.")
      .def(
          "data_ptr",
          [](const Tensor& self) { return reinterpret_cast<std::uintptr_t>(self.data_ptr()); },
          "The address of the first element in this process.")
      .def("is_contiguous", &Tensor::is_contiguous,
           "Whether the elements are row-major, without gaps.")
      .def("is_shared", &Tensor::is_shared, "True, except for a field of a received message.")
      .def(
          "shares_storage",
          [](const Tensor& self, nb::handle other) {
            return self.shares_storage(to_tensor(other, "other"));
          },
          any("other"), "Whether both are views of one storage, and so have one lock.")
      .def(
          "item",
          [](const Tensor& self) {
            return from_scalar(call(Work::kShort, [held = self] { return held.item(); }));
          },
          "The one element as a Python number, read under the lock.")
      .def("_row_major_bytes", row_major_bytes)
      // Between the bytes of float32 values and those of a dtype that NumPy lacks.
      .def_static("_encode",
                  [](const nb::bytes& floats, nb::handle dtype) {
                    return visit_small_float(
                        to_dtype(dtype), [&]<typename T>(T) { return convert<T, float>(floats); });
                  })
      .def_static("_decode", [](const nb::bytes& bits, nb::handle dtype) {
        return visit_small_float(to_dtype(dtype),
                                 [&]<typename T>(T) { return convert<float, T>(bits); });
      });
}

}  // namespace tensord::python
