#include "python/src/source.h"

#include <memory>

namespace tensord::python {
namespace {

// From the code of Python's struct module that NumPy gives for an aligned array in this machine's
// byte order. Others have a prefix.
std::optional<DType> dtype_for(std::string_view format) {
  static constexpr std::pair<std::string_view, DType> kCodes[] = {
      {"f", DType::kFloat32}, {"d", DType::kFloat64}, {"e", DType::kFloat16},
      {"?", DType::kBool},    {"b", DType::kInt8},    {"h", DType::kInt16},
      {"i", DType::kInt32},   {"l", DType::kInt64},   {"B", DType::kUInt8},
      {"H", DType::kUInt16},  {"I", DType::kUInt32},  {"L", DType::kUInt64}};
  static_assert(sizeof(long) == 8);
  for (const auto& [code, dtype] : kCodes) {
    if (format == code) return dtype;
  }
  return std::nullopt;
}

// The usual case, a plain and contiguous NumPy array. Describing it in Python would take longer
// than all the rest of making a small tensor.
std::optional<ArrayView> plain_array(nb::handle value) {
  static constinit PyObject* ndarray = nullptr;
  if (ndarray == nullptr) ndarray = package_attribute("numpy", "ndarray").release().ptr();
  if (value.type().ptr() != ndarray) return std::nullopt;
  Py_buffer buffer;
  if (PyObject_GetBuffer(value.ptr(), &buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> released(&buffer, PyBuffer_Release);
  const std::optional<DType> dtype = dtype_for(buffer.format);
  if (!dtype) return std::nullopt;
  return ArrayView(buffer.buf, *dtype, Shape(buffer.shape, buffer.shape + buffer.ndim));
}

}  // namespace

Source::Source(nb::handle value, const char* describe, nb::handle detail) {
  if (std::optional<ArrayView> array = plain_array(value)) {
    owner_ = nb::borrow(value);  // NumPy refuses to resize an array that others refer to.
    plain_.emplace(std::move(*array));
  } else {
    described_.emplace(package_attribute("tensord._arrays", describe)(value, detail));
  }
}

}  // namespace tensord::python
