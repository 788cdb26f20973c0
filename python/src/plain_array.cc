#include "python/src/plain_array.h"

#include <nanobind/ndarray.h>

#include <algorithm>

#include "core/dtypes.h"

namespace tensord::python {
namespace {

bool is_aligned(const ArrayView& array) {
  return reinterpret_cast<std::uintptr_t>(array.data) % element_size(array.dtype) == 0;
}

// While its memoryview lives, NumPy refuses to resize the array.
std::optional<ArrayView> from_numpy(nb::handle value, nb::object& owner) {
  owner = nb::steal(PyMemoryView_FromObject(value.ptr()));
  if (!owner.is_valid()) throw nb::python_error();
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(owner.ptr());
  const auto* const info =
      std::ranges::find(kDTypes, std::string_view(buffer.format), &DTypeInfo::buffer);
  if (info == kDTypes.end() || std::cmp_not_equal(info->size, buffer.itemsize)) return std::nullopt;
  ArrayView array(buffer.buf, info->dtype, Shape(buffer.shape, buffer.shape + buffer.ndim),
                  Strides(buffer.strides, buffer.strides + buffer.ndim));
  for (std::int64_t& stride : array.strides) {
    if (stride % buffer.itemsize != 0) return std::nullopt;
    stride /= buffer.itemsize;
  }
  return array;
}

// Looking an attribute up by its text would take as long as getting it.
const auto& torch_attributes() {
  static const struct {
    nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
    nb::handle dtype = PyUnicode_InternFromString("dtype");
    nb::handle is_conj = PyUnicode_InternFromString("is_conj");
    nb::handle is_cpu = PyUnicode_InternFromString("is_cpu");
    nb::handle is_neg = PyUnicode_InternFromString("is_neg");
    nb::handle is_nested = PyUnicode_InternFromString("is_nested");
    nb::handle nbytes = PyUnicode_InternFromString("nbytes");
    nb::handle shape = PyUnicode_InternFromString("shape");
    nb::handle stride = PyUnicode_InternFromString("stride");
    nb::handle untyped_storage = PyUnicode_InternFromString("untyped_storage");
  } all{};
  return all;
}

// Throws for one that we lack, such as a quantized one.
DType dtype_of_torch(nb::handle dtype) {
  // PyTorch has one object for each, which it never frees. The GIL guards this.
  static auto& known = *new std::vector<std::pair<PyObject*, DType>>;
  for (const auto& [object, ours] : known) {
    if (object == dtype.ptr()) return ours;
  }
  const DType ours = parse_dtype(nb::str(dtype).c_str());
  known.emplace_back(dtype.ptr(), ours);
  return ours;
}

// DLPack's table of C functions, as far as the one that describes a tensor. PyTorch has it in its
// later versions, and that one call saves five through Python.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  std::array<void*, 4> others;
  int (*describe)(void* object, nb::dlpack::dltensor* out);
};

const ExchangeApi* find_exchange_api(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* const api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return api->major_version == 1 && api->describe != nullptr ? api : nullptr;
}

// Where a tensor on the CPU says that its elements are. PyTorch raises if it has no strides.
std::optional<ArrayView> claimed_by_torch(nb::handle value) {
  const auto& name = torch_attributes();
  const DType dtype = dtype_of_torch(value.attr(name.dtype));
  static const ExchangeApi* const api = find_exchange_api(value.type());
  if (api == nullptr) {
    if (!to_flag(value.attr(name.is_cpu)) || to_flag(value.attr(name.is_nested)))
      return std::nullopt;
    return ArrayView(to_address(nb::cast<std::uintptr_t>(value.attr(name.data_ptr)())), dtype,
                     to_integers(nb::handle(value.attr(name.shape)), "the shape"),
                     to_integers(nb::handle(value.attr(name.stride)()), "the strides"));
  }
  nb::dlpack::dltensor tensor;
  if (api->describe(value.ptr(), &tensor) != 0) throw nb::python_error();
  if (tensor.device.device_type != nb::device::cpu::value) return std::nullopt;
  return ArrayView(to_address(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset),
                   dtype, Shape(tensor.shape, tensor.shape + tensor.ndim),
                   Strides(tensor.strides, tensor.strides + tensor.ndim));
}

// PyTorch raises if a tensor has no storage, as a sparse one has not.
std::optional<ArrayView> from_torch(nb::handle value, nb::object& owner) {
  const auto& name = torch_attributes();
  if (to_flag(value.attr(name.is_neg)())) return std::nullopt;
  owner = value.attr(name.untyped_storage)();
  std::optional<ArrayView> claimed = claimed_by_torch(value);
  if (!claimed) return std::nullopt;
  const ArrayView& array = *claimed;
  if (info_of(array.dtype).kind == Kind::kComplex && to_flag(value.attr(name.is_conj)()))
    return std::nullopt;
  const auto start = nb::cast<std::uintptr_t>(owner.attr(name.data_ptr)());
  const auto size = nb::cast<std::uintptr_t>(owner.attr(name.nbytes)());
  const auto address = reinterpret_cast<std::uintptr_t>(array.data);
  // A storage can be freed or shrunk under its tensors.
  if (start == 0 || address - start >= size || array.shape.size() != array.strides.size())
    return std::nullopt;
  std::uint64_t room = (size - (address - start)) / element_size(array.dtype);
  for (std::size_t d = 0; d < array.shape.size(); ++d) {
    std::uint64_t reach = 0;
    if (__builtin_mul_overflow(array.shape[d] - 1, array.strides[d], &reach) || reach >= room)
      return std::nullopt;
    room -= reach;
  }
  if (room == 0) return std::nullopt;
  return claimed;
}

// Whether the value's class is exactly that one, of a module that may not be imported yet.
bool is_exactly(nb::handle value, const char* module, const char* name, PyObject*& type) {
  if (type == nullptr) {
    PyObject* const loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module);
    if (loaded == nullptr) return false;
    type = nb::object(nb::handle(loaded).attr(name)).release().ptr();
  }
  return value.type().ptr() == type;
}

}  // namespace

std::optional<ArrayView> plain_array(nb::handle value, nb::object& owner) {
  static PyObject* numpy_array = nullptr;
  static PyObject* torch_tensor = nullptr;
  static PyObject* torch_parameter = nullptr;
  std::optional<ArrayView> array;
  try {
    if (is_exactly(value, "numpy", "ndarray", numpy_array)) {
      array = from_numpy(value, owner);
    } else if (is_exactly(value, "torch", "Tensor", torch_tensor) ||
               is_exactly(value, "torch.nn", "Parameter", torch_parameter)) {
      array = from_torch(value, owner);
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;  // Ctrl-C and the like.
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
  if (array && !is_aligned(*array)) return std::nullopt;
  return array;
}

}  // namespace tensord::python
