#include "client/table/batch.h"

#include <algorithm>

#include "client/table/table_impl.h"
#include "client/tensor/operands.h"
#include "core/cast.h"
#include "ops/fit.h"
#include "ops/transfer.h"

namespace tensord {
namespace internal {
namespace {

void check_has_numbers(const Field& field) {
  if (!field.has_numbers()) fail_invalid("it is ", to_string(field), ", and cannot take numbers");
}

// Whether a row of the field can have that shape. An empty list cannot show its items' shape.
bool is_row_of(const Field& field, Dims shape) {
  if (field.kind == FieldKind::kFixed) return std::ranges::equal(shape, field.shape);
  return !shape.empty() && (std::ranges::equal(shape.subspan(1), field.shape) ||
                            (shape.size() == 1 && shape[0] == 0));
}

}  // namespace

// Adds the part of the operand that `pick` returns, once that has checked it.
template <typename Pick>
shm::ByteSpan Batch::take(std::size_t field, const Operand& operand, const Pick& pick) {
  Operands operands;
  const ops::Operand source = operands.add(operand);
  Element number;
  const auto as_view = [&](const Scalar& scalar) {
    const DType dtype = std::visit([]<typename T>(T) { return dtype_of<T>(); }, scalar.value());
    number = to_element(scalar, dtype);
    return ops::View{number.bytes.data(), dtype, {}, {}};
  };
  const auto* const scalar = std::get_if<Scalar>(&source);
  const ops::View view = pick(scalar != nullptr ? as_view(*scalar) : std::get<ops::View>(source));
  // A tensor is copied, so that no other lock is held while we wait for the table's.
  const bool is_tensor = !operands.requests().empty();
  const shm::LockSet lock = is_tensor ? operands.lock() : shm::LockSet();
  const shm::ByteSpan bytes = converted(view, fields_[field].dtype, is_tensor || scalar != nullptr);
  add_run(field, bytes);
  return bytes;
}

void Batch::add_rows(std::size_t field, const Operand& rows) {
  const Field& spec = fields_[field];
  check_has_numbers(spec);
  take(field, rows, [&](const ops::View& view) {
    const Dims shape = view.shape;
    const bool is_empty_list = shape.size() == 1 && shape[0] == 0;
    if (!is_empty_list && (shape.empty() || !is_row_of(spec, shape.subspan(1)))) {
      fail_invalid("it is ", to_string(spec), ", but the array has the shape ", shape,
                   is_row_of(spec, shape) ? "; put a single row in a list"
                                          : ", whose first dimension is the rows");
    }
    if (spec.kind == FieldKind::kVariable && shape[0] > 0) {
      std::vector<std::uint64_t>& lengths = columns_[field].lengths;
      lengths.insert(lengths.end(), shape[0], shape[1]);
    }
    return view;
  });
}

void Batch::add_row(std::size_t field, const Operand& row) {
  const Field& spec = fields_[field];
  check_has_numbers(spec);
  const shm::ByteSpan bytes = take(field, row, [&](const ops::View& view) {
    if (!is_row_of(spec, view.shape)) {
      fail_invalid("it is ", to_string(spec), ", but a row has the shape ", view.shape,
                   view.shape.empty() ? "; give a list of rows, even for a single one" : "");
    }
    return view;
  });
  if (spec.kind == FieldKind::kVariable)
    columns_[field].lengths.push_back(bytes.size() / shm::item_bytes(spec));
}

void Batch::add_checked(std::size_t field, shm::ByteSpan bytes) {
  add_run(field, bytes);
  const Field& spec = fields_[field];
  if (spec.kind != FieldKind::kFixed)
    columns_[field].lengths.push_back(bytes.size() / shm::item_bytes(spec));
}

void Batch::add_text(std::size_t field, std::string_view row) {
  const Field& spec = fields_[field];
  if (spec.has_numbers()) fail_invalid("it is ", to_string(spec), ", and cannot take text");
  if (spec.kind == FieldKind::kText) check_utf8(row);
  add_checked(field, std::as_bytes(std::span(row)));
}

void Batch::add_packed(std::size_t field, const Operand& items,
                       std::span<const std::int64_t> offsets) {
  const Field& spec = fields_[field];
  Shape shape;
  shm::ByteSpan bytes = take(field, items, [&](ops::View view) {
    if (spec.kind == FieldKind::kFixed || view.shape.empty() ||
        !std::ranges::equal(view.shape.subspan(1), spec.shape))
      fail_invalid("it is ", to_string(spec), ", but the lists' items have the shape ",
                   view.shape.subspan(view.shape.empty() ? 0 : 1));
    if (offsets.empty() || offsets.front() < 0 || offsets.back() > view.shape[0] ||
        !std::ranges::is_sorted(offsets))
      fail_invalid("the offsets are out of order, or reach beyond the values");
    view.data += offsets.front() * view.strides[0] * std::int64_t(element_size(view.dtype));
    shape.assign(view.shape.begin(), view.shape.end());
    shape[0] = offsets.back() - offsets.front();
    view.shape = shape;
    return view;
  });
  for (std::size_t i = 1; i < offsets.size(); ++i) {
    const auto length = static_cast<std::uint64_t>(offsets[i] - offsets[i - 1]);
    columns_[field].lengths.push_back(length);
    if (spec.kind != FieldKind::kText) continue;
    check_utf8({reinterpret_cast<const char*>(bytes.data()), length});
    bytes = bytes.subspan(length);
  }
}

// Row-major, in host memory. If the view `may_change` before the append, it is copied in any case.
shm::ByteSpan Batch::converted(const ops::View& view, DType dtype, bool may_change) {
  const std::size_t size = static_cast<std::size_t>(numel(view.shape)) * element_size(dtype);
  if (size == 0) return {};
  if (view.dtype == dtype && !may_change && view.accelerator == nullptr &&
      is_contiguous(view.shape, view.strides))
    return {view.data, size};
  const ops::Scratch copy(view.shape, dtype, nullptr);
  copies_.push_back(copy.memory());
  if (view.dtype == dtype) {
    ops::copy({copy.view()}, view);
  } else {
    ops::convert_faithfully(copy.view().data, dtype, ops::HostBytes(view).get(), view.dtype);
  }
  return {copy.view().data, size};
}

void Batch::add_run(std::size_t field, shm::ByteSpan bytes) {
  if (bytes.empty()) return;
  columns_[field].runs.push_back(bytes);
  columns_[field].bytes += bytes.size();
}

std::uint64_t Batch::row_count() const { return shm::count_new_rows(fields_, columns_); }

std::int64_t Batch::append_to(const Table& table, Timeout timeout) const {
  const TableImpl& impl = Access::impl(table);
  if (impl.store->is_private()) fail(ErrorCode::kPermissionDenied, kIsPickledTable);
  const std::uint64_t count = row_count();
  const shm::LockSet lock = impl.lock(shm::Mode::kWrite, timeout);
  if (count == 0) return static_cast<std::int64_t>(impl.data.rows().end);
  if (const auto needed = impl.data.missing_room(columns_, count)) {
    if (impl.readable->retired() == shm::kPurged)
      fail(ErrorCode::kConflict, "its store was purged, so it cannot grow; open it again");
    impl.data.note_present(impl.store->grow_table(*impl.append_lock->segment, *needed));
  }
  return static_cast<std::int64_t>(impl.data.append(columns_, count));
}

}  // namespace internal

std::int64_t Table::append(const std::vector<std::pair<std::string, Column>>& columns,
                           Timeout timeout) const {
  return internal::operation("append", *impl_, [&] {
    internal::Batch batch(fields());
    std::vector<bool> is_given(fields().size());
    for (const auto& named : columns) {
      const std::string& key = named.first;
      const auto field = static_cast<std::size_t>(std::ranges::find(fields(), key, &Field::key) -
                                                  fields().begin());
      if (field == is_given.size()) fail_invalid("the table has no field ", quote(key));
      if (is_given[field]) fail_invalid("field ", quote(key), " is given twice");
      is_given[field] = true;
      with_context([&] { return "field " + quote(key); },
                   [&] { named.second.add_to(batch, field); });
    }
    for (std::size_t i = 0; i < is_given.size(); ++i) {
      if (!is_given[i]) fail_invalid("field ", quote(fields()[i].key), " is missing");
    }
    return batch.append_to(*this, timeout);
  });
}

void Column::add_to(internal::Batch& batch, std::size_t field) const {
  if (const auto* const array = std::get_if<Operand>(&value_)) {
    batch.add_rows(field, *array);
  } else if (const auto* const arrays = std::get_if<std::vector<Operand>>(&value_)) {
    for (const Operand& row : *arrays) batch.add_row(field, row);
  } else {
    for (const std::string_view row : std::get<Texts>(value_)) batch.add_text(field, row);
  }
}

}  // namespace tensord
