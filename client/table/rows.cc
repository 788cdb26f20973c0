// Reading a table: views of a growing one's rows, and copies of any one's.
#include <algorithm>

#include "client/store/private_store.h"
#include "client/table/for_bindings.h"
#include "client/table/table_impl.h"
#include "ops/transfer.h"

namespace tensord {

using internal::Access;
using internal::RowsImpl;
using internal::TableImpl;
using shm::RowRange;

namespace {

using Numbers = std::vector<std::uint64_t>;  // Of rows.

// Where a bound of a slice falls among that many rows: from `least` to `least + size`.
std::int64_t clamp_bound(std::int64_t bound, std::int64_t size, std::int64_t least = 0) {
  return std::clamp(bound < 0 ? bound + size : bound, least, least + size);
}

Numbers numbers_in(RowRange rows, std::optional<std::int64_t> start,
                   std::optional<std::int64_t> stop, std::int64_t step) {
  if (step == 0) fail_invalid("the step cannot be 0");
  const std::int64_t size = std::ssize(rows);
  const bool rises = step > 0;
  const std::int64_t least = rises ? 0 : -1;
  const std::int64_t first = clamp_bound(start.value_or(rises ? 0 : INT64_MAX), size, least);
  const std::int64_t end = clamp_bound(stop.value_or(rises ? INT64_MAX : INT64_MIN), size, least);
  step = std::clamp(step, -size - 1, size + 1);
  Numbers numbers;
  numbers.reserve(std::max<std::int64_t>((end - first) / step + 1, 0));
  for (std::int64_t i = first; rises ? i < end : i > end; i += step)
    numbers.push_back(rows.first + i);
  return numbers;
}

RowsImpl::Column copy_fixed(const TableImpl& table, std::size_t field, const Numbers& numbers) {
  const Shape bytes = {std::ssize(numbers),
                       static_cast<std::int64_t>(table.data.layout().places[field].item_bytes)};
  const ops::Scratch copy(bytes, DType::kUInt8, nullptr);
  table.data.copy_rows(field, numbers, copy.memory().get());
  return {{{copy.memory().get(), static_cast<std::size_t>(numel(bytes))}}, copy.memory()};
}

RowsImpl::Column copy_variable(const TableImpl& table, std::size_t field, const Numbers& numbers) {
  const std::uint64_t item_bytes = table.data.layout().places[field].item_bytes;
  RowsImpl::Column column;
  std::vector<shm::ByteSpan> rows;
  rows.reserve(numbers.size());
  column.offsets.reserve(numbers.size() + 1);
  column.offsets.push_back(0);
  for (const std::uint64_t number : numbers) {
    const shm::ByteSpan row = rows.emplace_back(table.data.row(field, number));
    __builtin_prefetch(row.data());
    column.offsets.push_back(column.offsets.back() + std::int64_t(row.size() / item_bytes));
  }
  const Shape bytes = {column.offsets.back(), static_cast<std::int64_t>(item_bytes)};
  column.values = ops::Scratch(bytes, DType::kUInt8, nullptr).memory();
  std::byte* end = column.values.get();
  for (const shm::ByteSpan row : rows) end = std::ranges::copy(row, end).out;
  column.view = {{column.values.get(), end}, column.offsets};
  return column;
}

// Copies the rows that `pick` takes from those of one moment: all fields, or `only` one.
template <typename Pick>
RowsImpl copy_rows(const std::shared_ptr<TableImpl>& table, const Pick& pick,
                   std::optional<std::size_t> only = {}) {
  RowsImpl copy{table};
  const auto try_copy = [&](RowRange rows) {
    const Numbers numbers = pick(rows);
    copy.size = std::ssize(numbers);
    copy.columns.clear();
    copy.columns.reserve(table->spec.fields.size());
    for (std::size_t field = 0; field < table->spec.fields.size(); ++field) {
      if (only && field != *only) continue;
      const bool is_fixed = table->spec.fields[field].kind == FieldKind::kFixed;
      copy.columns.push_back((is_fixed ? copy_fixed : copy_variable)(*table, field, numbers));
    }
    return numbers.empty() || table->data.has_kept(std::ranges::min(numbers));
  };
  if (try_copy(table->rows())) return copy;
  // Appenders have overtaken us in a ring, and could do so every time.
  const shm::LockSet no_appends = table->lock(shm::Mode::kRead);
  try_copy(table->data.rows());
  return copy;
}

RowsImpl view_rows(const std::shared_ptr<TableImpl>& table, RowRange rows) {
  RowsImpl view{table, std::ssize(rows)};
  view.columns.reserve(table->spec.fields.size());
  for (std::size_t field = 0; field < table->spec.fields.size(); ++field)
    view.columns.push_back({table->data.column(field, rows)});
  return view;
}

template <typename Read>
Rows read_rows(const TableImpl& table, const Read& read) {
  return Access::rows(std::make_shared<const RowsImpl>(internal::operation("read", table, read)));
}

}  // namespace

Row Table::operator[](std::int64_t index) const {
  if (impl_->data.is_ring()) return Row(gather({&index, 1}));
  return Row(read_rows(*impl_, [&] {
    const std::uint64_t number = impl_->rows().at(index);
    return view_rows(impl_, {number, number + 1});
  }));
}

Rows Table::rows(std::int64_t start, std::int64_t stop) const {
  if (impl_->data.is_ring()) return internal::copy_slice(*this, start, stop, 1);
  return read_rows(*impl_, [&] {
    const std::int64_t size = std::ssize(impl_->rows());
    const auto first = static_cast<std::uint64_t>(clamp_bound(start, size));
    return view_rows(impl_, {first, std::max<std::uint64_t>(first, clamp_bound(stop, size))});
  });
}

Rows Table::gather(std::span<const std::int64_t> indices) const {
  const auto pick = [&](RowRange rows) {
    Numbers numbers(indices.size());
    for (std::size_t i = 0; i < indices.size(); ++i) numbers[i] = rows.at(indices[i]);
    return numbers;
  };
  return read_rows(*impl_, [&] { return copy_rows(impl_, pick); });
}

Tensor Table::column(std::string_view key) const {
  return internal::operation("read", *impl_, [&] {
    const std::size_t index = internal::field_index(fields(), key);
    const Field& field = fields()[index];
    if (field.kind != FieldKind::kFixed) {
      fail_invalid("field ", quote(key), " is ", to_string(field),
                   ", which no tensor can hold; index the table by rows");
    }
    if (impl_->data.is_ring()) {
      const auto all = [](RowRange rows) { return numbers_in(rows, {}, {}, 1); };
      internal::Batch batch({&field, 1});
      const RowsImpl copy = copy_rows(impl_, all, index);
      batch.add_checked(0, copy.columns[0].view.values);
      return internal::private_table(name(), batch, 0).column(key);
    }
    const RowRange rows = impl_->rows();
    const shm::TableLayout& layout = impl_->data.layout();
    Shape shape = field.shape;
    shape.insert(shape.begin(), std::ssize(rows));
    const Storage storage{static_cast<std::uint32_t>(1 + index),
                          layout.starts[layout.places[index].values],
                          impl_->data.column(index, rows).values.size()};
    return make_tensor(impl_->store, impl_->readable,
                       name().empty() ? "" : str_cat(name(), ":", key),
                       {"", storage, contiguous_layout(std::move(shape), field.dtype)});
  });
}

std::int64_t Rows::size() const noexcept { return impl_->size; }

std::span<const std::byte> Rows::bytes(std::string_view key, std::optional<std::int64_t> row,
                                       DType dtype) const {
  const TableImpl& table = *impl_->table;
  return internal::operation("read", table, [&] {
    const std::size_t index = internal::field_index(table.spec.fields, key);
    const Field& field = table.spec.fields[index];
    if (field.dtype != dtype)
      fail_invalid("field ", quote(key), " is ", to_string(field), " but was accessed as ", dtype);
    const RowRange all{0, static_cast<std::uint64_t>(size())};
    const std::uint64_t first = row ? all.at(*row) : 0;
    return impl_->columns[index].view.rows({first, row ? first + 1 : all.end},
                                           table.data.layout().places[index].item_bytes);
  });
}

std::string_view Rows::text(std::string_view key, std::int64_t row) const& {
  const std::span<const std::byte> all = bytes(key, row, DType::kUInt8);
  return {reinterpret_cast<const char*>(all.data()), all.size()};
}

void internal::view_row(const Table& table, std::int64_t index, std::span<shm::ByteSpan> fields) {
  const TableImpl& impl = Access::impl(table);
  operation("read", impl, [&] {
    const std::uint64_t number = impl.data.rows().at(index);
    for (std::size_t i = 0; i < fields.size(); ++i) {
      fields[i] = impl.data.row(i, number);
      __builtin_prefetch(fields[i].data());
    }
  });
}

internal::ColumnMemory internal::column_of(const Rows& rows, std::size_t field) {
  const RowsImpl::Column& column = Access::impl(rows).columns[field];
  return {column.view, column.values};
}

Rows internal::copy_slice(const Table& table, std::optional<std::int64_t> start,
                          std::optional<std::int64_t> stop, std::int64_t step) {
  const auto pick = [&](RowRange rows) { return numbers_in(rows, start, stop, step); };
  return read_rows(Access::impl(table),
                   [&] { return copy_rows(Access::shared_impl(table), pick); });
}

}  // namespace tensord
