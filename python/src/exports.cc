#include "python/src/exports.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <unordered_map>

#include "core/dtypes.h"

namespace tensord::python {
namespace {

// Never destroyed: arrays may die after the statics have.
auto& by_address = *new std::map<const void*, Export*>;

static_assert(sizeof(long) == 8, "the buffer protocol's \"l\" stands for int64");

bool is_loaded(const char* name) {
  PyObject* const module = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return module != nullptr && module != Py_None;
}

bool needs_private_mapping(const Tensor& tensor) {
  return tensor.readonly() && !tensor.device().is_cuda();
}

// PyTorch may get our memory by way of NumPy or DLPack, and must then know it for ours.
void teach_pytorch() {
  if (is_loaded("torch") && !is_loaded("tensord._torch"))
    package_attribute("tensord._imports", "import_torch_hooks")();
}

// Outside any guard, since other tasks will share the Export.
Tensor storage_of(const Tensor& tensor) { return tensor.storage().under({}); }

nb::object make_export(Tensor storage, std::shared_ptr<void> private_mapping) {
  return new_instance<Export>(std::move(storage), std::move(private_mapping));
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

// The start of DLPack's DLManagedTensorVersioned.
struct VersionedHead {
  std::array<std::uint32_t, 2> version;
  void* context;
  void (*deleter)(VersionedHead*);
  std::uint64_t flags;
};

// A DLPack capsule with the tensor's shape and dtype, over memory that `owner` keeps alive.
nb::object dlpack_capsule(const Tensor& tensor, nb::handle owner, std::uintptr_t address,
                          const std::vector<std::int64_t>& strides, std::pair<int, int> device,
                          nb::handle max_version, std::uint64_t flags) {
  if (std::ssize(strides) != tensor.dim()) refuse_buffer("the tensor was resized meanwhile");
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const DTypeInfo& info = info_of(tensor.dtype());
  if (8 * info.size % info.bits != 0)
    refuse_buffer("DLPack has no " + std::string(info.name) + "; view it as uint8 for its bytes");
  // The values in one element are its lanes, as PyTorch has it.
  const nb::dlpack::dtype dtype{info.dlpack, info.bits,
                                static_cast<std::uint16_t>(8 * info.size / info.bits)};
  nb::ndarray<nb::array_api> array(const_cast<void*>(to_address(address)), shape.size(),
                                   shape.data(), owner, strides.data(), dtype, device.first,
                                   device.second);
  nb::object capsule =
      array.cast(nb::rv_policy::reference).attr("__dlpack__")(nb::arg("max_version") = max_version);
  // nanobind has no way to say that the memory is a copy.
  if (const char* const name = "dltensor_versioned"; PyCapsule_IsValid(capsule.ptr(), name) != 0)
    static_cast<VersionedHead*>(PyCapsule_GetPointer(capsule.ptr(), name))->flags = flags;
  return capsule;
}

}  // namespace

nb::object Export::shared(const Tensor& tensor) {
  Tensor storage = storage_of(tensor);
  teach_pytorch();  // Before the search, since other threads run meanwhile.
  const auto found = by_address.find(storage.data_ptr());
  if (found == by_address.end() || storage.numel() == 0)
    return make_export(std::move(storage), nullptr);
  // On a GPU, read-only and writable handles have one address. A table's field grows at its own.
  if (!storage.readonly() || storage.numel() > found->second->storage_.numel())
    found->second->storage_ = std::move(storage);
  return nb::find(found->second);
}

nb::object Export::of(const Tensor& tensor, bool writable) {
  const Tensor storage = tensor.storage();
  if (writable && needs_private_mapping(storage)) {
    teach_pytorch();
    return make_export(storage_of(storage),
                       call(Work::kLong, [&] { return storage.map_copy_on_write(); }));
  }
  call(Work::kShort, [&] { storage.data<const std::uint8_t>(); });  // It throws Torn.
  return shared(storage);
}

nb::list Export::of(const Bundle& bundle) {
  nb::list exports;
  if (bundle.size() == 0 || !needs_private_mapping(bundle.begin()->second)) {
    for (const Bundle::Item& item : bundle) exports.append(of(item.second, true));
    return exports;
  }
  teach_pytorch();
  const auto starts = call(Work::kLong, [&] { return bundle.map_copy_on_write(); });
  std::unordered_map<const void*, nb::handle> made;
  for (auto start = starts.begin(); const Bundle::Item& item : bundle) {
    Tensor storage = storage_of(item.second);
    const bool is_empty = storage.numel() == 0;  // It may have its neighbour's address.
    const auto tied = is_empty ? made.end() : made.find(start->get());
    const nb::object memory =
        tied != made.end() ? nb::borrow(tied->second) : make_export(std::move(storage), *start);
    if (!is_empty) made.emplace(start->get(), memory);
    exports.append(memory);
    ++start;
  }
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
}

Export::~Export() {
  if (storage_.numel() == 0) return;
  by_address.erase(data_);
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
      .def_prop_ro("is_private", &Export::is_private)
      .def_rw("torch_storage", &Export::torch_storage);
  module.def("find_export", [](std::uintptr_t address) {
    const Export* const found = Export::containing(to_address(address));
    return found != nullptr ? nb::find(found) : nb::none();
  });
  tensor.def("_writable_export", [](const Tensor& self) { return Export::of(self, true); });
  tensor.def("_shared_export", Export::shared);
  tensor.def("_dlpack_capsule", dlpack_capsule, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg());
}

}  // namespace tensord::python
