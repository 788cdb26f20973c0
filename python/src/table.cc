// What is behind tensord.Table: opening tables, and their rows as Python's values.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <numeric>

#include "client/store/private_store.h"
#include "client/store/references.h"
#include "client/table/for_bindings.h"
#include "core/text.h"
#include "python/src/new_array.h"
#include "python/src/table_input.h"

namespace tensord::python {
namespace {

using Handle = nb::handle;

std::vector<nb::object> keys_of(const std::vector<Field>& fields) {
  std::vector<nb::object> keys;
  for (const Field& field : fields) {
    PyObject* key = nb::str(field.key.data(), field.key.size()).release().ptr();
    PyUnicode_InternInPlace(&key);
    keys.push_back(nb::steal(key));
  }
  return keys;
}

// A table, and what each of its rows would otherwise need anew.
struct TableHandle {
  explicit TableHandle(const Table& opened)
      : table(opened), keys(keys_of(opened.fields())), base(owner_of(opened)) {
    for (const Field& field : opened.fields()) {
      std::size_t bytes = element_size(field.dtype);
      for (const std::int64_t size : field.shape) bytes *= size;
      item_bytes.push_back(bytes);
    }
  }

  Table table;
  std::vector<nb::object> keys;
  nb::object base;  // Of the views of its memory.
  std::vector<std::size_t> item_bytes;
};

// For a read in which only an index can be invalid.
template <typename Read>
auto by_index(const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInvalidArgument) raise("OutOfRange", error.what());
    throw;
  }
}

Rows gather(const TableHandle& self, std::span<const std::int64_t> indices) {
  // Up to 256 KiB. The GIL can take far longer to come back than that takes to copy.
  const std::size_t row_bytes = std::reduce(self.item_bytes.begin(), self.item_bytes.end());
  const Work work = work_on(static_cast<std::int64_t>(indices.size() * row_bytes / 16));
  return by_index([&] { return call(work, [&] { return self.table.gather(indices); }); });
}

// An array of whole items. Unless it `has_length`, it is just one.
nb::object array_of(const TableHandle& self, std::size_t field, shm::ByteSpan bytes,
                    bool has_length, Handle base, bool is_writable) {
  const Field& spec = self.table.fields()[field];
  std::array<std::int64_t, kMaxRank> shape;  // NOLINT(*-member-init): only its start is used
  shape[0] = static_cast<std::int64_t>(bytes.size() / self.item_bytes[field]);
  std::ranges::copy(spec.shape, shape.begin() + 1);
  return view_array(bytes.data(),
                    std::span(shape).first(1 + spec.shape.size()).subspan(has_length ? 0 : 1),
                    numpy_dtype(spec.dtype), base, is_writable);
}

// One row's value in a field. `base` keeps the bytes alive.
nb::object value_of(const TableHandle& self, std::size_t field, shm::ByteSpan bytes, Handle base,
                    bool is_writable) {
  const Field& spec = self.table.fields()[field];
  if (spec.has_numbers())
    return array_of(self, field, bytes, spec.kind == FieldKind::kVariable, base, is_writable);
  const auto* const start = reinterpret_cast<const char*>(bytes.data());
  if (spec.kind == FieldKind::kBytes) return nb::bytes(start, bytes.size());
  if (PyObject* const text = PyUnicode_DecodeUTF8(start, std::ssize(bytes), nullptr))
    return nb::steal(text);
  if (PyErr_ExceptionMatches(PyExc_UnicodeError) == 0) throw nb::python_error();
  PyErr_Clear();
  raise("Unavailable", "the table is damaged: its text under " + quote(spec.key) + " is not UTF-8");
}

// For a copy, whose offsets need no check.
shm::ByteSpan row_in(const shm::ColumnView& copy, std::int64_t row, std::size_t item_bytes) {
  if (copy.offsets.empty()) return copy.values.subspan(row * item_bytes, item_bytes);
  return copy.values.first(copy.offsets[row + 1] * item_bytes)
      .subspan(copy.offsets[row] * item_bytes);
}

// Calls `use` with the number of each row of a copy, and its value in the field.
template <typename Use>
void for_each_value(const TableHandle& self, const Rows& copy, std::size_t field, const Use& use) {
  const auto [view, memory] = internal::column_of(copy, field);
  const nb::object base = owner_of(memory);
  for (std::int64_t i = 0; i < copy.size(); ++i)
    use(i, value_of(self, field, row_in(view, i, self.item_bytes[field]), base, true));
}

// A dict with an array for each fixed field, and a list for each other.
nb::dict as_columns(const TableHandle& self, const Rows& copy) {
  nb::dict columns;
  for (std::size_t field = 0; field < self.keys.size(); ++field) {
    if (self.table.fields()[field].kind == FieldKind::kFixed) {
      const auto [view, memory] = internal::column_of(copy, field);
      columns[self.keys[field]] = array_of(self, field, view.values, true, owner_of(memory), true);
    } else {
      nb::list values;
      for_each_value(self, copy, field, [&](auto /*row*/, Handle value) { values.append(value); });
      columns[self.keys[field]] = values;
    }
  }
  return columns;
}

// A list with a dict of that class for each row.
nb::list as_rows(const TableHandle& self, const Rows& copy, Handle type) {
  nb::list rows;
  for (std::int64_t i = 0; i < copy.size(); ++i) rows.append(type());
  for (std::size_t field = 0; field < self.keys.size(); ++field) {
    for_each_value(self, copy, field, [&](std::int64_t row, Handle value) {
      if (PyDict_SetItem(rows[row].ptr(), self.keys[field].ptr(), value.ptr()) != 0)
        throw nb::python_error();
    });
  }
  return rows;
}

nb::object row(const TableHandle& self, std::int64_t index) {
  if (self.table.capacity()) {
    return as_rows(self, gather(self, {&index, 1}), reinterpret_cast<PyObject*>(&PyDict_Type))[0];
  }
  std::vector<shm::ByteSpan> fields(self.keys.size());
  by_index([&] { internal::view_row(self.table, index, fields); });
  nb::dict values;
  for (std::size_t i = 0; i < fields.size(); ++i)
    values[self.keys[i]] = value_of(self, i, fields[i], self.base, false);
  return values;
}

std::optional<std::int64_t> to_bound(Handle bound) {
  if (bound.is_none()) return std::nullopt;
  if (PyIndex_Check(bound.ptr()) == 0) raise_wrong_type("a slice's bound", "an integer", bound);
  const std::int64_t clamped = PyNumber_AsSsize_t(bound.ptr(), nullptr);
  if (clamped == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return clamped;
}

// For a slice, or whatever tensord._columns.as_indices() takes.
Rows copy_of(const TableHandle& self, Handle which) {
  if (PySlice_Check(which.ptr())) {
    return call(Work::kLong,
                [&, start = to_bound(which.attr("start")), stop = to_bound(which.attr("stop")),
                 step = to_bound(which.attr("step")).value_or(1)] {
                  return internal::copy_slice(self.table, start, stop, step);
                });
  }
  nb::object indices = nb::borrow(which);
  std::optional<PlainBytes> array = contiguous_array(indices, DType::kInt64);
  if (!array || array->shape.size() != 1) {
    const std::int64_t size = call(Work::kShort, [&] { return self.table.size(); });
    indices = package_attribute("tensord._columns", "as_indices")(which, size);
    array = contiguous_array(indices, DType::kInt64);
  }
  if (!array) raise_wrong_type("the indices", "integers", indices);
  return gather(self, array->as<std::int64_t>());
}

// An array has __index__ too, and a torch tensor's takes any single element.
bool is_one_index(Handle key) {
  if (PyLong_CheckExact(key.ptr())) return true;
  if (const auto array = contiguous_array(key, DType::kInt64)) return array->shape.empty();
  return PyIndex_Check(key.ptr()) != 0 &&
         to_flag(package_attribute("tensord._columns", "is_one_index")(key));
}

nb::object item(const TableHandle& self, Handle key) {
  if (PyUnicode_Check(key.ptr())) {
    return nb::cast(call(self.table.capacity() ? Work::kLong : Work::kShort,
                         [&, text = to_text(key, "the key")] { return self.table.column(text); }));
  }
  if (!is_one_index(key)) return as_columns(self, copy_of(self, key));
  return row(self, to_bound(key).value_or(0));
}

// For each field, its values as an array of bytes, and its offsets or None. They are read-only.
nb::list buffers(const TableHandle& self) {
  const Rows all = call(Work::kLong, [&] { return self.table.rows(); });
  const nb::object base = owner_of(all);
  const auto flat = [&]<typename T>(std::span<const T> values, DType dtype) {
    const std::array shape = {std::ssize(values)};
    return view_array(std::as_bytes(values).data(), shape, numpy_dtype(dtype), base, false);
  };
  nb::list columns;
  for (std::size_t field = 0; field < self.keys.size(); ++field) {
    const shm::ColumnView& view = internal::column_of(all, field).view;
    columns.append(
        nb::make_tuple(flat(view.values, DType::kUInt8),
                       view.offsets.empty() ? nb::none() : flat(view.offsets, DType::kInt64)));
  }
  return columns;
}

std::int64_t append(const TableHandle& self, const nb::dict& columns, Handle timeout) {
  const Timeout limit = to_timeout(timeout);
  const auto subject = [&] {
    return self.table.name().empty() ? "append" : "append " + quote(self.table.name());
  };
  return in_context(subject, [&] {
    const TableInput input(self.table.fields(), self.keys, columns);
    return call(input.work(), [&] { return input.batch().append_to(self.table, limit); });
  });
}

std::vector<Field> to_fields(const nb::list& items) {
  std::vector<Field> fields;
  for (const Handle item : items) fields.push_back(to_field(item));
  return fields;
}

TableHandle create_table(const Store& store, Handle name, const nb::list& fields, Handle capacity) {
  TableOptions options;
  if (!capacity.is_none()) options.capacity = to_integer(capacity, "the capacity");
  return TableHandle(call(Work::kLong, [&, text = to_name(name), specs = to_fields(fields)] {
    return store.table(text, specs, options);
  }));
}

TableHandle open_table(const Store& store, Handle name, Handle timeout) {
  return TableHandle(
      call(Work::kLong, [&, text = to_text(name, "the name"), limit = to_timeout(timeout)] {
        return store.table(text, limit);
      }));
}

TableHandle private_table(const std::string& name, const nb::list& items, std::uint64_t capacity,
                          const nb::dict& columns) {
  const std::vector<Field> fields = to_fields(items);
  const TableInput input(fields, keys_of(fields), columns);
  return TableHandle(
      call(Work::kLong, [&] { return internal::private_table(name, input.batch(), capacity); }));
}

}  // namespace

void bind_tables(nb::module_& module, nb::class_<Store>& connection) {
  const auto value = nb::arg().none();
  nb::class_<TableHandle>(module, "TableHandle")
      .def_prop_ro("name", [](const TableHandle& self) { return self.table.name(); })
      .def_prop_ro("capacity", [](const TableHandle& self) { return self.table.capacity(); })
      .def_prop_ro("stale", [](const TableHandle& self) { return self.table.stale(); })
      .def_prop_ro("appended", [](const TableHandle& self) { return self.table.appended(); })
      .def_prop_ro("connection", [](const TableHandle& self) { return self.table.store(); })
      .def("fields",
           [](const TableHandle& self) {
             nb::list fields;
             for (const Field& field : self.table.fields()) fields.append(from_field(field));
             return fields;
           })
      .def("size",
           [](const TableHandle& self) {
             return call(Work::kShort, [&] { return self.table.size(); });
           })
      .def("item", item, value)
      .def(
          "rows",
          [](const TableHandle& self, Handle which, const nb::type_object& type) {
            return as_rows(self, copy_of(self, which), type);
          },
          value, nb::arg())
      .def("buffers", buffers)
      .def("append", append, nb::arg(), value)
      .def(
          "wait",
          [](const TableHandle& self, Handle rows, Handle timeout) {
            return call(Work::kShort,
                        [&, count = to_integer(rows, "rows"), limit = to_timeout(timeout)] {
                          return self.table.wait(count, limit);
                        });
          },
          value, value)
      .def("give_name",
           [](const TableHandle& self, const std::string& name) {
             return call(Work::kLong, [&] { return internal::give_name(self.table, name); });
           })
      .def(
          "reference",
          [](const TableHandle& self, Handle lifetime, std::uint64_t carrier,
             bool ends_with_sender) {
            const internal::Route route{to_timeout(lifetime), carrier, ends_with_sender};
            return from_bytes(
                call(Work::kLong, [&] { return internal::make_reference(self.table, route); }));
          },
          value, nb::arg(), nb::arg());
  connection.def("open_table", open_table, value, value)
      .def("create_table", create_table, value, nb::arg(), value)
      .def("claim_table", [](const Store& self, const nb::bytes& reference) {
        return TableHandle(call(
            Work::kLong, [&, bytes = to_bytes(reference)] { return self.claim_table(bytes); }));
      });
  module.def("private_table", private_table);
}

}  // namespace tensord::python
