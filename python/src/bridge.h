// What every binding needs: Python's values as the library's, and errors.
#pragma once

#include <nanobind/nanobind.h>
#include <tensord/tensord.h>

#include <optional>
#include <string>
#include <vector>

#include "python/src/call.h"

namespace tensord::python {

// Arguments arrive as plain objects and are converted here, so that a wrong one raises our errors.
inline auto any(const char* name) { return nb::arg(name).none(); }

// Raises the class of that name in tensord._errors.
[[noreturn]] void raise(const char* type, const std::string& message);
[[noreturn]] void raise_wrong_type(const char* what, const char* expected, nb::handle value);
void register_error_translator();

// Raises it again with that before its message, if it is one of ours.
[[noreturn]] void raise_in_context(const std::string& context, nb::python_error& error);

// As with_context() in the library, but also for our errors in Python.
template <typename Context, typename Body>
decltype(auto) in_context(const Context& context, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(error.code(), std::string(context()) + ": " + error.what());
  } catch (nb::python_error& error) {
    raise_in_context(context(), error);
  }
}

// Sets Python's error from the exception that is being handled.
void set_current_error() noexcept;

// For a function that CPython calls without nanobind in between. Null if `body` throws.
template <typename Body>
PyObject* from_cpython(const Body& body) noexcept {
  try {
    return body().release().ptr();
  } catch (const std::exception&) {
    set_current_error();
    return nullptr;
  }
}

std::int64_t to_integer(nb::handle value, const char* what);
double to_real(nb::handle value, const char* what);
bool to_flag(nb::handle value);
std::string to_text(nb::handle value, const char* what);
Timeout to_timeout(nb::handle seconds);
const Tensor& to_tensor(nb::handle value, const char* what);
std::vector<Tensor> to_tensors(nb::handle values, const char* what);

// A sequence of integers, or a single one.
std::vector<std::int64_t> to_integers(nb::handle values, const char* what);

// As f(2, 3) or f((2, 3)).
std::vector<std::int64_t> to_integers(const nb::args& values, const char* what);

// Nothing unless it is one of Python's own numbers.
std::optional<Scalar> try_scalar(nb::handle value);

// Also takes NumPy's numbers, and tensors of one element.
Scalar to_scalar(nb::handle value, const char* what);

inline const void* to_address(std::uintptr_t number) {
  return reinterpret_cast<const void*>(number);  // NOLINT(performance-no-int-to-ptr)
}

inline DType to_dtype(nb::handle name) { return parse_dtype(to_text(name, "the dtype")); }

inline std::optional<std::string> to_name(nb::handle name) {
  return name.is_none() ? std::nullopt : std::optional(to_text(name, "the name"));
}

// From a dict of (shape, dtype).
std::vector<MemberSpec> to_specs(const nb::dict& layout);

// Between a field and (key, shape, dtype). A variable shape begins with None. Text and bytes have
// no shape, and str or bytes for a dtype.
Field to_field(nb::handle field);
nb::tuple from_field(const Field& field);

inline std::optional<Device> to_optional_device(nb::handle name) {
  return name.is_none() ? std::nullopt : std::optional<Device>(to_text(name, "the device"));
}

inline CudaSharing to_sharing(nb::handle name) {
  return name.is_none() ? CudaSharing::kDefault : parse_cuda_sharing(to_text(name, "cuda_sharing"));
}

// A number of bytes, or text such as "64MiB". A negative one is 0, which the library refuses.
std::uint64_t to_size(nb::handle size, const char* what);

inline std::optional<std::uint64_t> to_undo_bytes(nb::handle size) {
  return size.is_none() ? std::nullopt : std::optional(to_size(size, "undo_bytes"));
}

Metadata to_metadata(const nb::dict& metadata);

inline std::string to_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes from_bytes(const std::string& bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

nb::object from_scalar(const Scalar& scalar);
nb::tuple to_tuple(const std::vector<std::int64_t>& values);

// A function or class of one of the package's Python modules.
nb::object package_attribute(const char* module, const char* name);

// As nb::cast, but quicker, and also for a class that cannot be moved.
template <typename T, typename... Arguments>
nb::object new_instance(Arguments&&... arguments) {
  static constinit PyObject* type = nullptr;
  if (type == nullptr) type = nb::type<T>().ptr();
  nb::object instance = nb::inst_alloc(type);
  new (nb::inst_ptr<T>(instance)) T(std::forward<Arguments>(arguments)...);
  nb::inst_mark_ready(instance);
  return instance;
}

using TensorClass = nb::class_<Tensor>;

void bind_exports(nb::module_& module, TensorClass& tensor);
void bind_description(TensorClass& tensor);
void bind_views(TensorClass& tensor);
void bind_indexing(TensorClass& tensor);
void bind_ops(nb::module_& module, TensorClass& tensor);
void bind_locks(nb::module_& module, TensorClass& tensor);
void bind_bundles(nb::module_& module, nb::class_<Store>& connection);
void bind_channels(nb::module_& module, nb::class_<Store>& connection);
void bind_tables(nb::module_& module, nb::class_<Store>& connection);
void bind_feeds(nb::module_& module, nb::class_<Store>& connection);
void bind_reports(nb::class_<Store>& connection);
void bind_store(nb::module_& module, TensorClass& tensor);

}  // namespace tensord::python
