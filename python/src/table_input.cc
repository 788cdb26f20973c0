#include "python/src/table_input.h"

#include <algorithm>

#include "core/text.h"
#include "python/src/new_array.h"

namespace tensord::python {
namespace {

constexpr const char* kModule = "tensord._columns";

bool is_plain_list(nb::handle value) noexcept {
  return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr());
}

// Only until Python code runs, which could change a list.
std::span<PyObject*> items_of(nb::handle list) noexcept {
  return {PySequence_Fast_ITEMS(list.ptr()), static_cast<std::size_t>(Py_SIZE(list.ptr()))};
}

// For a dict that lacks a field's key, or has more.
[[noreturn]] void refuse_keys(std::span<const Field> fields, nb::handle columns) {
  for (const auto& [key, column] : nb::borrow<nb::dict>(columns)) {
    const std::string text = to_text(key, "each key");
    if (std::ranges::find(fields, text, &Field::key) == fields.end())
      raise("InvalidArgument", "the table has no field " + quote(text));
  }
  const auto missing = std::ranges::find_if(fields, [&](const Field& field) {
    return !nb::borrow<nb::dict>(columns).contains(nb::str(field.key.data(), field.key.size()));
  });
  raise("InvalidArgument", missing != fields.end() ? "field " + quote(missing->key) + " is missing"
                                                   : "the dict was changed meanwhile");
}

}  // namespace

TableInput::TableInput(std::span<const Field> fields, std::span<const nb::object> keys,
                       nb::handle columns)
    : batch_(fields) {
  if (nb::len(columns) != fields.size()) refuse_keys(fields, columns);
  kept_.reserve(2 * fields.size());
  for (std::size_t i = 0; i < fields.size(); ++i) {
    const nb::object column = nb::borrow(PyDict_GetItem(columns.ptr(), keys[i].ptr()));
    if (!column.is_valid()) refuse_keys(fields, columns);
    in_context([&] { return "field " + quote(fields[i].key); }, [&] { add_column(i, column); });
  }
}

Work TableInput::work() const noexcept {
  std::uint64_t bytes = 0;
  for (const shm::NewValues& column : batch_.columns()) bytes += column.bytes;
  return work_on(static_cast<std::int64_t>(bytes / sizeof(float)));
}

void TableInput::add_column(std::size_t field, nb::handle column) {
  const Field& spec = batch_.fields()[field];
  if (spec.kind == FieldKind::kFixed && try_add_as_it_is(field, column, 1)) return;
  nb::object rows = nb::borrow(column);
  if (!is_plain_list(rows)) {
    rows = package_attribute(kModule, "as_rows_or_chunks")(column, from_field(spec));
    if (!is_plain_list(rows)) return add_chunks(field, rows);
  }
  if (spec.kind == FieldKind::kFixed && spec.shape.empty()) {
    if (const std::optional<ArrayView> numbers = try_numbers(rows))
      return batch_.add_rows(field, *numbers);
  }
  for (std::size_t i = 0; i < items_of(rows).size(); ++i) {
    const nb::object row = nb::borrow(items_of(rows)[i]);
    in_context([&] { return "row " + std::to_string(i); },
               [&] { spec.has_numbers() ? add_row(field, row) : add_text(field, row); });
  }
}

// Each is an array of rows and None, or an array of items and their offsets.
void TableInput::add_chunks(std::size_t field, nb::handle chunks) {
  for (const nb::handle chunk : chunks) {
    const Operand& values = operand_of(chunk[0]);
    const nb::object offsets = chunk[1];
    const std::optional<PlainBytes> bounds = contiguous_array(offsets, DType::kInt64);
    call(Work::kLong, [&] {
      if (!bounds) return batch_.add_rows(field, values);
      batch_.add_packed(field, values, bounds->as<std::int64_t>());
    });
  }
}

void TableInput::add_row(std::size_t field, nb::handle row) {
  if (try_add_as_it_is(field, row, 0)) return;
  if (const std::optional<Scalar> number = try_scalar(row)) return batch_.add_row(field, *number);
  if (const std::optional<ArrayView> numbers = try_numbers(row))
    return batch_.add_row(field, *numbers);
  const Operand& values = operand_of(row);
  call(Work::kShort, [&] { batch_.add_row(field, values); });
}

void TableInput::add_text(std::size_t field, nb::handle row) {
  const bool is_text = batch_.fields()[field].kind == FieldKind::kText;
  const bool is_buffer = PyByteArray_Check(row.ptr()) || PyMemoryView_Check(row.ptr());
  if (is_text ? !PyUnicode_Check(row.ptr()) : !PyBytes_Check(row.ptr()) && !is_buffer)
    raise_wrong_type("it", is_text ? "a str" : "bytes", row);
  // Asking a str for its UTF-8 would leave a copy in it for good.
  if (is_text && PyUnicode_IS_COMPACT_ASCII(row.ptr())) {
    kept_.push_back(nb::borrow(row));
    return batch_.add_checked(
        field, {static_cast<const std::byte*>(PyUnicode_DATA(row.ptr())), nb::len(row)});
  }
  const nb::handle bytes = kept_.emplace_back(
      nb::steal(is_text ? PyUnicode_AsUTF8String(row.ptr()) : PyBytes_FromObject(row.ptr())));
  if (!bytes.is_valid() && PyErr_ExceptionMatches(PyExc_UnicodeError) != 0) {
    PyErr_Clear();
    raise("InvalidArgument", "the text has a lone surrogate, so it is not valid UTF-8");
  }
  if (!bytes.is_valid()) throw nb::python_error();
  batch_.add_checked(
      field, {reinterpret_cast<const std::byte*>(PyBytes_AS_STRING(bytes.ptr())), nb::len(bytes)});
}

// For an array that has the field's own dtype, and after so many dimensions the shape of a row.
bool TableInput::try_add_as_it_is(std::size_t field, nb::handle value, std::size_t leading_dims) {
  const Field& spec = batch_.fields()[field];
  const std::optional<PlainBytes> array = contiguous_array(value, spec.dtype);
  if (spec.kind == FieldKind::kVariable) ++leading_dims;
  if (!array || array->shape.size() < leading_dims ||
      !std::ranges::equal(array->shape.subspan(leading_dims), spec.shape))
    return false;
  kept_.push_back(nb::borrow(value));
  batch_.add_checked(field, array->bytes);
  return true;
}

// For a list of Python's floats, or of its integers and bools.
std::optional<ArrayView> TableInput::try_numbers(nb::handle list) {
  if (!is_plain_list(list)) return std::nullopt;
  const std::span<PyObject*> items = items_of(list);
  const bool are_floats = !items.empty() && PyFloat_Check(items[0]);
  const auto is_alike = [&](PyObject* item) {
    return are_floats ? PyFloat_Check(item) : PyLong_Check(item);
  };
  if (!std::ranges::all_of(items, is_alike)) return std::nullopt;
  const nb::handle memory =
      kept_.emplace_back(nb::bytes(static_cast<const char*>(nullptr), 8 * items.size()));
  void* const data = PyBytes_AS_STRING(memory.ptr());
  int overflow = 0;
  for (std::size_t i = 0; i < items.size() && overflow == 0; ++i) {
    if (are_floats) {
      static_cast<double*>(data)[i] = PyFloat_AS_DOUBLE(items[i]);
    } else {
      static_cast<std::int64_t*>(data)[i] = PyLong_AsLongLongAndOverflow(items[i], &overflow);
    }
  }
  if (overflow != 0) return std::nullopt;
  return ArrayView(data, are_floats ? DType::kFloat64 : DType::kInt64, {std::ssize(items)});
}

const Operand& TableInput::operand_of(nb::handle value) {
  return arguments_.emplace_back(value, "describe_rows", nb::none()).get();
}

}  // namespace tensord::python
