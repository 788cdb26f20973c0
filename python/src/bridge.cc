#include "python/src/bridge.h"

#include <cmath>

#include "core/text.h"

namespace tensord::python {
namespace {

void set_error(const char* type, std::string_view message) {
  // A path in the message may not be UTF-8.
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"));
  PyErr_SetObject(package_attribute("tensord._errors", type).ptr(), text.ptr());
}

// For a conversion that has just failed. Ctrl-C and the like pass through.
void clear_conversion_error() {
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
}

nb::tuple to_items(nb::handle values, const char* what, const char* expected) {
  PyObject* const items = PySequence_Tuple(values.ptr());
  if (items != nullptr) return nb::steal<nb::tuple>(items);
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
  PyErr_Clear();
  raise_wrong_type(what, expected, values);
}

}  // namespace

nb::object package_attribute(const char* module, const char* name) {
  // Importing a loaded module takes ten times as long as looking it up.
  PyObject* const loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  return (loaded != nullptr ? nb::borrow(loaded) : nb::module_::import_(module)).attr(name);
}

void raise(const char* type, const std::string& message) {
  set_error(type, message);
  throw nb::python_error();
}

void raise_wrong_type(const char* what, const char* expected, nb::handle value) {
  raise("WrongType",
        std::string(what) + " must be " + expected + ", not " + nb::inst_name(value).c_str());
}

void raise_in_context(const std::string& context, nb::python_error& error) {
  if (!error.matches(package_attribute("tensord._errors", "Error"))) throw std::move(error);
  raise(nb::str(error.type().attr("__name__")).c_str(),
        context + ": " + nb::str(error.value()).c_str());
}

void register_error_translator() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error&) {
      set_current_error();
    }
  });
}

void set_current_error() noexcept {
  try {
    try {
      throw;
    } catch (const Error& error) {
      set_error(std::string(to_string(error.code())).c_str(), error.what());
    }
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

std::int64_t to_integer(nb::handle value, const char* what) {
  int overflow = 0;
  const std::int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) raise("InvalidArgument", std::string(what) + " does not fit in 64 bits");
  if (result != -1 || PyErr_Occurred() == nullptr) return result;
  clear_conversion_error();
  raise_wrong_type(what, "an integer", value);
}

double to_real(nb::handle value, const char* what) {
  const double result = PyFloat_AsDouble(value.ptr());
  if (result != -1 || PyErr_Occurred() == nullptr) return result;
  clear_conversion_error();
  raise_wrong_type(what, "a real number", value);
}

bool to_flag(nb::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth >= 0) return truth != 0;
  clear_conversion_error();
  raise_wrong_type("a flag", "True or False", value);
}

std::string to_text(nb::handle value, const char* what) {
  if (!nb::isinstance<nb::str>(value)) raise_wrong_type(what, "a str", value);
  Py_ssize_t size = 0;
  const char* const text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text != nullptr) return {text, static_cast<std::size_t>(size)};
  clear_conversion_error();
  raise("InvalidArgument", std::string(what) + " is not valid UTF-8");
}

std::uint64_t to_size(nb::handle size, const char* what) {
  if (nb::isinstance<nb::str>(size)) return parse_bytes(to_text(size, what));
  return std::max<std::int64_t>(to_integer(size, what), 0);
}

Metadata to_metadata(const nb::dict& metadata) {
  Metadata text;
  for (const auto& [key, value] : metadata)
    text[to_text(key, "each key of the metadata")] = to_text(value, "each value of the metadata");
  return text;
}

Timeout to_timeout(nb::handle seconds) {
  if (seconds.is_none()) return kForever;
  const double value = to_real(seconds, "the timeout");
  if (std::isnan(value))
    raise("InvalidArgument", "the timeout is NaN; give seconds, or None to wait for ever");
  return std::chrono::duration<double>(value);
}

const Tensor& to_tensor(nb::handle value, const char* what) {
  if (!nb::isinstance<Tensor>(value) || !nb::inst_ready(value))
    raise_wrong_type(what, "a tensord.Tensor", value);
  return *nb::inst_ptr<Tensor>(value);
}

std::vector<Tensor> to_tensors(nb::handle values, const char* what) {
  if (nb::isinstance<Tensor>(values)) raise_wrong_type(what, "a list of tensors", values);
  std::vector<Tensor> tensors;
  for (const nb::handle item : to_items(values, what, "a list of tensors"))
    tensors.push_back(to_tensor(item, "each item"));
  return tensors;
}

std::vector<std::int64_t> to_integers(nb::handle values, const char* what) {
  if (PySequence_Check(values.ptr()) == 0) return {to_integer(values, what)};
  if (nb::isinstance<nb::str>(values)) raise_wrong_type(what, "a sequence of integers", values);
  std::vector<std::int64_t> integers;
  for (const nb::handle item : to_items(values, what, "a sequence of integers"))
    integers.push_back(to_integer(item, what));
  return integers;
}

std::vector<std::int64_t> to_integers(const nb::args& values, const char* what) {
  return to_integers(values.size() == 1 ? nb::handle(values[0]) : nb::handle(values), what);
}

std::vector<MemberSpec> to_specs(const nb::dict& layout) {
  std::vector<MemberSpec> specs;
  for (const auto& [key, spec] : layout)
    specs.push_back({to_text(key, "each key"), to_integers(nb::handle(spec[0]), "the shape"),
                     to_dtype(spec[1])});
  return specs;
}

Field to_field(nb::handle field) {
  std::string key = to_text(field[0], "each key");
  const nb::object shape = field[1];
  const nb::object dtype = field[2];
  if (dtype.is(nb::str("").type())) return Field::text(std::move(key));
  if (dtype.is(nb::bytes("").type())) return Field::bytes(std::move(key));
  if (nb::len(shape) == 0 || !shape[0].is_none())
    return Field::fixed(std::move(key), to_integers(nb::handle(shape), "each size"),
                        to_dtype(dtype));
  const nb::object rest = shape[nb::slice(nb::int_(1), nb::none(), nb::none())];
  return Field::variable(std::move(key), to_dtype(dtype),
                         to_integers(nb::handle(rest), "each later size"));
}

nb::tuple from_field(const Field& field) {
  const nb::str key(field.key.data(), field.key.size());
  if (!field.has_numbers()) {
    return nb::make_tuple(key, nb::tuple(),
                          field.kind == FieldKind::kText ? key.type() : nb::bytes("").type());
  }
  const nb::tuple first =
      field.kind == FieldKind::kVariable ? nb::make_tuple(nb::none()) : nb::tuple();
  return nb::make_tuple(key, first + to_tuple(field.shape), to_string(field.dtype).data());
}

std::optional<Scalar> try_scalar(nb::handle value) {
  PyObject* const object = value.ptr();
  if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_Check(object)) {
    int overflow = 0;
    const std::int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) return integer;
    const std::uint64_t large = PyLong_AsUnsignedLongLong(object);
    if (PyErr_Occurred() == nullptr) return large;
    clear_conversion_error();
    raise("InvalidArgument", "the integer does not fit in 64 bits");
  }
  if (PyComplex_Check(object))
    return std::complex(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
  return std::nullopt;
}

Scalar to_scalar(nb::handle value, const char* what) {
  if (const auto scalar = try_scalar(value)) return *scalar;
  if (const auto scalar = try_scalar(package_attribute("tensord._arrays", "as_number")(value)))
    return *scalar;
  raise_wrong_type(what, "a number", value);
}

nb::object from_scalar(const Scalar& scalar) {
  return std::visit(
      []<typename T>(T value) -> nb::object {
        if constexpr (std::is_arithmetic_v<T>) {
          return nb::cast(value);
        } else {
          return nb::steal(PyComplex_FromDoubles(value.real(), value.imag()));
        }
      },
      scalar.value());
}

nb::tuple to_tuple(const std::vector<std::int64_t>& values) {
  nb::list items;
  for (const std::int64_t value : values) items.append(value);
  return nb::tuple(items);
}

}  // namespace tensord::python
