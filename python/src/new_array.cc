#include "python/src/new_array.h"

namespace tensord::python {
namespace {

// NumPy's C API is a table whose positions never change, so using it needs no headers.
constexpr int kArrayType = 2;
constexpr int kDescrFromType = 45;
constexpr int kNewFromDescr = 94;
constexpr int kSetBaseObject = 282;
constexpr int kWriteable = 0x400;
constexpr int kBoolType = 0;

using DescrFromType = PyObject*(int type);
using NewFromDescr = PyObject*(void* type, PyObject* dtype, int rank, const std::int64_t* shape,
                               const std::int64_t* strides, void* data, int flags, PyObject*);
using SetBaseObject = int(PyObject* array, PyObject* base);

// How every array begins.
struct ArrayHead {
  PyObject object;
  std::byte* data;
};

void** numpy_api() {
  static constinit void** table = nullptr;
  if (table == nullptr) {
    // The module's name depends on NumPy's version.
    const nb::object core = nb::module_::import_("numpy").attr("array").attr("__self__");
    table = static_cast<void**>(nb::cast<nb::capsule>(core.attr("_ARRAY_API")).data());
  }
  return table;
}

}  // namespace

nb::object new_array(std::shared_ptr<std::byte> memory, std::span<const std::int64_t> shape,
                     nb::handle dtype) {
  using Owner = std::shared_ptr<std::byte>;
  void** const api = numpy_api();
  // Each of the two calls steals a reference.
  nb::object array = nb::steal(reinterpret_cast<NewFromDescr*>(api[kNewFromDescr])(
      api[kArrayType], dtype.inc_ref().ptr(), static_cast<int>(shape.size()), shape.data(), nullptr,
      memory.get(), kWriteable, nullptr));
  if (!array.is_valid()) throw nb::python_error();
  nb::capsule base(new Owner(std::move(memory)),
                   [](void* owner) noexcept { delete static_cast<Owner*>(owner); });
  if (reinterpret_cast<SetBaseObject*>(api[kSetBaseObject])(array.ptr(), base.release().ptr()) != 0)
    throw nb::python_error();
  return array;
}

std::pair<nb::object, std::byte*> new_bool_array(std::span<const std::int64_t> shape) {
  void** const api = numpy_api();
  PyObject* const dtype = reinterpret_cast<DescrFromType*>(api[kDescrFromType])(kBoolType);
  PyObject* const array = reinterpret_cast<NewFromDescr*>(api[kNewFromDescr])(
      api[kArrayType], dtype, static_cast<int>(shape.size()), shape.data(), nullptr, nullptr, 0,
      nullptr);
  if (array == nullptr) throw nb::python_error();
  return {nb::steal(array), reinterpret_cast<ArrayHead*>(array)->data};
}

}  // namespace tensord::python
