#include "python/src/new_array.h"

#include "core/dtypes.h"

namespace tensord::python {
namespace {

// NumPy's C API is a table whose positions never change, so using it needs no headers.
constexpr int kArrayType = 2;
constexpr int kDescrFromType = 45;
constexpr int kNewFromDescr = 94;
constexpr int kSetBaseObject = 282;
constexpr int kRowMajorAndAligned = 0x101;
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
  int rank;
  std::int64_t* shape;
  std::int64_t* strides;
  PyObject* base;
  PyObject* dtype;
  int flags;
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
  const std::byte* const data = memory.get();
  return view_array(data, shape, dtype, owner_of(std::move(memory)), true);
}

nb::object view_array(const std::byte* data, std::span<const std::int64_t> shape, nb::handle dtype,
                      nb::handle base, bool is_writable) {
  void** const api = numpy_api();
  // Each of the two calls steals a reference.
  nb::object array = nb::steal(reinterpret_cast<NewFromDescr*>(api[kNewFromDescr])(
      api[kArrayType], dtype.inc_ref().ptr(), static_cast<int>(shape.size()), shape.data(), nullptr,
      const_cast<std::byte*>(data), is_writable ? kWriteable : 0, nullptr));
  if (!array.is_valid() ||
      reinterpret_cast<SetBaseObject*>(api[kSetBaseObject])(array.ptr(), base.inc_ref().ptr()) != 0)
    throw nb::python_error();
  return array;
}

nb::handle numpy_dtype(DType dtype) {
  static constinit std::array<PyObject*, kDTypeCount + 1> known{};  // The GIL guards it.
  PyObject*& found = known.at(static_cast<std::size_t>(dtype));
  if (found == nullptr)
    found = package_attribute("tensord._dtypes", "numpy_dtype")(to_string(dtype).data())
                .release()
                .ptr();
  return found;
}

std::optional<PlainBytes> contiguous_array(nb::handle value, DType dtype) {
  if (value.type().ptr() != numpy_api()[kArrayType] || info_of(dtype).buffer.empty())
    return std::nullopt;
  const nb::handle wanted = numpy_dtype(dtype);
  const auto& array = *reinterpret_cast<const ArrayHead*>(value.ptr());
  // NumPy has one object for each of its own dtypes, but unpickling makes others.
  if ((array.flags & kRowMajorAndAligned) != kRowMajorAndAligned ||
      (array.dtype != wanted.ptr() && !wanted.equal(nb::handle(array.dtype))))
    return std::nullopt;
  const std::span<const std::int64_t> shape(array.shape, array.rank);
  std::size_t size = element_size(dtype);
  for (const std::int64_t each : shape) size *= each;
  return PlainBytes{{array.data, size}, shape};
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
