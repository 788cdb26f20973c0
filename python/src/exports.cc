#include "python/src/exports.h"

#include <nanobind/ndarray.h>

#include <map>

#include "core/dtypes.h"

namespace tensord::python {
namespace {

// Never destroyed: arrays may die after the statics have.
using Index = std::map<const void*, Export*>;
Index& by_address = *new Index;
Index& private_by_shared_address = *new Index;

static_assert(sizeof(long) == 8, "the buffer protocol's \"l\" stands for int64");

bool is_loaded(const char* name) {
  PyObject* const module = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return module != nullptr && module != Py_None;
}

bool needs_private_mapping(const Tensor& tensor) {
  return tensor.readonly() && !tensor.device().is_cuda();
}

struct BufferOwner {
  nb::object memory;
  std::vector<Py_ssize_t> shape;
  std::vector<Py_ssize_t> strides;
};

[[noreturn]] void refuse_buffer(const std::string& why) {
  PyErr_SetString(PyExc_BufferError, why.c_str());
  throw nb::python_error();
}

void describe_buffer(nb::handle self, Py_buffer& view, int flags) {
  const Tensor tensor = to_tensor(self, "self");
  if (tensor.device().is_cuda()) refuse_buffer("the tensor is on a GPU; call .cpu() first");
  const char* const format = info_of(tensor.dtype()).buffer.data();
  if (*format == 0) {
    refuse_buffer("the buffer protocol has no " + std::string(to_string(tensor.dtype())));
  }
  if ((flags & PyBUF_WRITABLE) != 0 && tensor.readonly()) refuse_buffer("the tensor is read-only");
  const auto width = static_cast<Py_ssize_t>(element_size(tensor.dtype()));
  auto owner = std::make_unique<BufferOwner>(
      BufferOwner{Export::of(tensor, false), tensor.shape(), tensor.stride()});
  for (Py_ssize_t& stride : owner->strides) stride *= width;
  view = {tensor.data_ptr(),
          nullptr,
          static_cast<Py_ssize_t>(tensor.nbytes()),
          width,
          tensor.readonly() ? 1 : 0,
          static_cast<int>(tensor.dim()),
          const_cast<char*>(format),
          owner->shape.data(),
          owner->strides.data(),
          nullptr,
          nullptr};

  const auto asks = [flags](int request) { return (flags & request) == request; };
  const char order = asks(PyBUF_F_CONTIGUOUS)                           ? 'F'
                     : asks(PyBUF_ANY_CONTIGUOUS)                       ? 'A'
                     : asks(PyBUF_C_CONTIGUOUS) || !asks(PyBUF_STRIDES) ? 'C'
                                                                        : '\0';
  if (order != 0 && PyBuffer_IsContiguous(&view, order) == 0)
    refuse_buffer("the tensor is not contiguous");
  if (!asks(PyBUF_FORMAT)) view.format = nullptr;
  if (!asks(PyBUF_STRIDES)) view.strides = nullptr;
  if (!asks(PyBUF_ND)) {
    view.shape = nullptr;
    view.ndim = 1;
  }
  view.internal = owner.release();
}

int get_tensor_buffer(PyObject* self, Py_buffer* view, int flags) noexcept {
  view->obj = from_cpython([&] {
    describe_buffer(self, *view, flags);
    return nb::borrow(self);
  });
  return view->obj != nullptr ? 0 : -1;
}

void release_tensor_buffer(PyObject* /*self*/, Py_buffer* view) noexcept {
  delete static_cast<BufferOwner*>(view->internal);
}

int get_export_buffer(PyObject* self, Py_buffer* view, int flags) noexcept {
  if (!nb::inst_ready(self) || nb::inst_ptr<Export>(self)->storage().device().is_cuda())
    return PyBuffer_FillInfo(view, self, nullptr, 0, 1, flags);
  const Export& memory = *nb::inst_ptr<Export>(self);
  return PyBuffer_FillInfo(view, self, memory.data(), memory.storage().numel(),
                           memory.is_writable() ? 0 : 1, flags);
}

// An object with __dlpack__, which nanobind implements in both its versions.
nb::object dlpack_exporter(const Tensor& self) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): `self` can be resized meanwhile
  const Tensor tensor = self;
  const nb::object memory = Export::of(tensor, true);
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const nb::dlpack::dtype dtype{info_of(tensor.dtype()).dlpack,
                                static_cast<std::uint8_t>(8 * element_size(tensor.dtype())), 1};
  // The offset is folded into the address, because consumers ignore DLPack's byte_offset.
  return nb::ndarray<nb::array_api>(
             nb::cast<Export&>(memory).first_element(tensor), shape.size(), shape.data(), memory,
             tensor.stride().data(), dtype,
             tensor.device().is_cuda() ? nb::device::cuda::value : nb::device::cpu::value,
             tensor.device().index())
      .cast(nb::rv_policy::reference);
}

}  // namespace

nb::object Export::find(const Tensor& storage, bool is_private) {
  const Index& index = is_private ? private_by_shared_address : by_address;
  const auto found = index.find(storage.data_ptr());
  return found != index.end() && storage.numel() > 0 ? nb::find(found->second) : nb::object();
}

nb::object Export::find_or_make(const Tensor& storage, std::shared_ptr<void> private_mapping) {
  // PyTorch may get this memory by way of NumPy or DLPack, and must then know it for ours.
  if (is_loaded("torch") && !is_loaded("tensord._torch"))
    package_attribute("tensord._imports", "import_torch_hooks")();
  // Another thread may have made one while we were without the GIL.
  if (nb::object found = find(storage, private_mapping != nullptr)) {
    // On a GPU, read-only and writable handles have one address.
    if (!storage.readonly()) nb::cast<Export&>(found).storage_ = storage;
    return found;
  }
  return nb::cast(new Export(storage, std::move(private_mapping)), nb::rv_policy::take_ownership);
}

nb::object Export::of(const Tensor& tensor, bool writable) {
  const Tensor storage = tensor.storage().under({});  // Other tasks will share the Export.
  if (!writable || !needs_private_mapping(storage)) return find_or_make(storage, nullptr);
  if (nb::object found = find(storage, true)) return found;
  return find_or_make(storage, call(Work::kLong, [&] { return storage.map_copy_on_write(); }));
}

nb::list Export::of(const Bundle& bundle) {
  std::vector<std::shared_ptr<void>> mappings(bundle.size());
  if (bundle.size() > 0 && needs_private_mapping(bundle.begin()->second))
    mappings = call(Work::kLong, [&] { return bundle.map_copy_on_write(); });
  nb::list exports;
  for (auto mapping = mappings.begin(); const Bundle::Item& item : bundle)
    exports.append(find_or_make(item.second.storage(), std::move(*mapping++)));
  return exports;
}

Export* Export::containing(const void* address) noexcept {
  const auto after = by_address.upper_bound(address);
  if (after == by_address.begin()) return nullptr;
  Export* const candidate = std::prev(after)->second;
  return std::less<const void*>()(address, candidate->data_ + candidate->storage_.numel())
             ? candidate
             : nullptr;
}

Export::Export(Tensor storage, std::shared_ptr<void> private_mapping)
    : storage_(std::move(storage)),
      private_mapping_(std::move(private_mapping)),
      data_(static_cast<std::byte*>(private_mapping_ ? private_mapping_.get()
                                                     : storage_.data_ptr())) {
  if (storage_.numel() == 0) return;  // It may have its neighbour's address.
  by_address[data_] = this;
  if (private_mapping_) private_by_shared_address[storage_.data_ptr()] = this;
}

Export::~Export() {
  if (storage_.numel() == 0) return;
  by_address.erase(data_);
  if (private_mapping_) private_by_shared_address.erase(storage_.data_ptr());
}

std::byte* Export::first_element(const Tensor& view) const {
  return data_ +
         (static_cast<std::byte*>(view.data_ptr()) - static_cast<std::byte*>(storage_.data_ptr()));
}

const PyType_Slot* tensor_buffer_slots() {
  static const std::array<PyType_Slot, 3> slots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_tensor_buffer)},
       {Py_bf_releasebuffer, reinterpret_cast<void*>(release_tensor_buffer)},
       {}}};
  return slots.data();
}

void bind_exports(nb::module_& module, TensorClass& tensor) {
  static const std::array<PyType_Slot, 2> slots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_export_buffer)}, {}}};
  nb::class_<Export>(module, "Export", nb::type_slots(slots.data()))
      .def_prop_ro("storage", [](const Export& self) { return self.storage(); })
      .def_prop_ro("address",
                   [](const Export& self) { return reinterpret_cast<std::uintptr_t>(self.data()); })
      .def_rw("torch_storage", &Export::torch_storage);
  module.def("find_export", [](std::uintptr_t address) {
    const Export* const found = Export::containing(to_address(address));
    return found != nullptr ? nb::find(found) : nb::none();
  });
  tensor.def("_writable_export", [](const Tensor& self) { return Export::of(self, true); });
  tensor.def("_dlpack_exporter", dlpack_exporter);
}

}  // namespace tensord::python
