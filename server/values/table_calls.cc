#include "server/values/table_calls.h"

#include <deque>

#include "ops/fit.h"
#include "ops/loop/bulk_copy.h"
#include "server/values/data_call.h"
#include "shm/table/table_data.h"

namespace tensord::server {
namespace {

using shm::RowRange;

// A table, for as long as one call uses it.
struct AttachedTable {
  AttachedTable(const CallContext& call, BindingPtr table, std::string_view address)
      : data(call),
        binding(std::move(table)),
        spec(binding->record.contents.table.value()),
        target(data.attachments.whole(*binding, std::string(parse_address(address).name))),
        rows(spec, target.data, target.data) {
    call.running.keep_revision(target.revision);
  }

  // Keeps appenders out. For writing it stays pending, so the daemon's death tears nothing.
  void lock(shm::Mode mode) { data.lock({{target.lock.get(), mode}}, ""); }

  DataCall data;
  const BindingPtr binding;
  const TableSpec& spec;
  const Target target;
  const shm::TableData rows;
};

// The rows that a selection takes from those of one moment.
class PickedRows {
 public:
  PickedRows(const Selection& selection, RowRange all)
      : indices_(selection.rows),
        first_(all.first),
        // A slice of one dimension says which.
        slice_(selection.slice(contiguous_layout({std::ssize(all)}, DType::kUInt8))) {
    if (slice_.shape.empty()) fail_invalid("a table's slice is a range; give an index in `rows`");
    for (std::int64_t i = 0; i < (indices_ ? size() : std::min<std::int64_t>(size(), 1)); ++i)
      lowest_ = std::min(lowest_, (*this)[i]);
  }

  std::int64_t size() const noexcept { return indices_ ? std::ssize(*indices_) : slice_.shape[0]; }
  std::uint64_t lowest() const noexcept { return lowest_; }

  // The number of a row.
  std::uint64_t operator[](std::int64_t i) const {
    const RowRange sliced{0, static_cast<std::uint64_t>(slice_.shape[0])};
    return first_ + slice_.offset + (indices_ ? sliced.at((*indices_)[i]) : i) * slice_.strides[0];
  }

  std::optional<RowRange> as_range() const {
    if (indices_ || slice_.strides[0] != 1 || size() == 0) return std::nullopt;
    return RowRange{lowest_, lowest_ + size()};
  }

 private:
  std::optional<Dims> indices_;
  std::uint64_t first_;
  Layout slice_;
  std::uint64_t lowest_ = UINT64_MAX;
};

// The positions of all the fields, or of the one that the address names.
std::vector<std::size_t> fields_at(const TableSpec& spec, std::string_view address) {
  const std::optional<std::string_view> key = parse_address(address).key;
  std::vector<std::size_t> fields;
  for (std::size_t i = 0; i < spec.fields.size(); ++i) {
    if (!key || spec.fields[i].key == *key) fields.push_back(i);
  }
  if (key && fields.empty()) fail(ErrorCode::kNotFound, "the table has no field ", quote(*key));
  return fields;
}

Shape shape_of(const Field& field, std::int64_t items) {
  Shape shape = field.shape;
  shape.insert(shape.begin(), items);
  check_shape(shape, field.dtype);
  return shape;
}

// A growing table's rows never change, so they go straight from shared memory.
void stream_field(const AttachedTable& table, std::size_t index, const PickedRows& picked,
                  FieldStream& stream) {
  const Field& field = table.spec.fields[index];
  const bool is_fixed = field.kind == FieldKind::kFixed;
  const std::uint64_t item_bytes = shm::item_bytes(field);
  const auto items_in = [&](shm::ByteSpan row) { return std::int64_t(row.size() / item_bytes); };
  std::int64_t items = is_fixed ? picked.size() : 0;
  for (std::int64_t i = 0; !is_fixed && i < picked.size(); ++i)
    items += items_in(table.rows.row(index, picked[i]));
  stream.begin(field.key, field.dtype, shape_of(field, items));
  if (const std::optional<RowRange> range = picked.as_range(); range && is_fixed)
    return stream.add(table.rows.column(index, *range).values);
  for (std::int64_t i = 0; i < picked.size(); ++i) {
    if (const auto ahead = i + std::int64_t{ops::kRowsAhead}; ahead < picked.size()) {
      const shm::ByteSpan later = table.rows.row(index, picked[ahead]);
      ops::prefetch_row(later.data(), later.size());
    }
    const shm::ByteSpan row = table.rows.row(index, picked[i]);
    if (!is_fixed) stream.add_length(items_in(row));
    stream.add(row);
  }
}

// A ring's are copied first, one field after another. Nothing if appenders have overtaken that.
std::optional<shm::ByteSpan> try_copy(AttachedTable& table, std::span<const std::size_t> fields,
                                      const PickedRows& picked, std::span<std::byte>& buffer) {
  std::int64_t row_bytes = 0;
  for (const std::size_t index : fields)
    row_bytes += static_cast<std::int64_t>(shm::item_bytes(table.spec.fields[index]));
  const std::uint64_t bytes = nbytes(contiguous_layout({picked.size(), row_bytes}, DType::kUInt8));
  if (bytes > buffer.size()) {
    buffer = with_context("the daemon copies a ring's rows before it sends them, so read fewer",
                          [&] { return table.data.await_buffer(bytes); });
  }
  constexpr std::size_t kRowsAtOnce = 1024;
  std::vector<std::uint64_t> numbers;
  for (std::byte* to = buffer.data(); const std::size_t index : fields) {
    for (std::int64_t i = 0; i < picked.size(); numbers.clear()) {
      while (i < picked.size() && numbers.size() < kRowsAtOnce) numbers.push_back(picked[i++]);
      table.rows.copy_rows(index, numbers, to);
      to += numbers.size() * table.rows.layout().places[index].item_bytes;
    }
  }
  return table.rows.has_kept(picked.lowest()) ? std::optional(buffer.first(bytes)) : std::nullopt;
}

void stream_rows(AttachedTable& table, const Selection& selection,
                 const std::function<void(std::uint64_t)>& describe, FieldStream& stream) {
  const std::vector<std::size_t> fields = fields_at(table.spec, selection.address);
  RowRange all = table.rows.rows();
  if (!table.rows.is_ring()) {
    const PickedRows picked(selection, all);
    describe(all.end);
    for (const std::size_t index : fields) stream_field(table, index, picked, stream);
    return;
  }
  std::span<std::byte> buffer;
  std::optional<shm::ByteSpan> copy;
  if (!table.rows.is_shortened(all)) copy = try_copy(table, fields, {selection, all}, buffer);
  if (!copy) {  // They could do so every time.
    table.lock(shm::Mode::kRead);
    all = table.rows.rows();
    copy = try_copy(table, fields, {selection, all}, buffer);
    table.data.unlock();
  }
  if (!copy) fail(ErrorCode::kUnavailable, "the table is damaged: its floor was overwritten");
  describe(all.end);
  const std::int64_t count = PickedRows(selection, all).size();
  for (shm::ByteSpan rest = *copy; const std::size_t index : fields) {
    const Field& field = table.spec.fields[index];
    const std::uint64_t bytes = count * shm::item_bytes(field);
    stream.begin(field.key, field.dtype, shape_of(field, count));
    stream.add(rest.first(bytes));
    rest = rest.subspan(bytes);
  }
}

// Each row's items must be among those that the shape counts, and a row of text must be UTF-8.
std::vector<std::uint64_t> checked_lengths(const Field& field, const FieldValues& given) {
  if (field.kind == FieldKind::kFixed) {
    if (!given.lengths.empty()) fail_invalid("it is ", to_string(field), ", and takes no lengths");
    return {};
  }
  const std::int64_t items = given.shape[0];
  std::int64_t start = 0;
  for (const std::int64_t length : given.lengths) {
    if (length < 0 || length > items - start)
      fail_invalid("the lengths are negative, or add up to more than its ", items, " items");
    if (field.kind == FieldKind::kText)
      check_utf8(std::string_view(given.data).substr(start, length));
    start += length;
  }
  if (start != items)
    fail_invalid("the lengths add up to ", start, " but it has ", items, " items");
  return {given.lengths.begin(), given.lengths.end()};
}

// `copies` keeps what has been converted.
shm::NewValues checked_column(const CallContext& call, const Field& field, const FieldValues& given,
                              std::deque<std::vector<std::byte>>& copies) {
  const Layout layout = given.checked_layout(field.dtype);
  if (layout.shape.empty() || !std::ranges::equal(Dims(layout.shape).subspan(1), field.shape)) {
    fail_invalid("it is ", to_string(field), ", but the shape is ", layout.shape,
                 ", whose first dimension is the ",
                 field.kind == FieldKind::kFixed ? "rows" : "items of all the rows");
  }
  shm::ByteSpan bytes = given.bytes();
  if (layout.dtype != field.dtype) {
    if (!field.has_numbers()) fail_invalid("it is ", to_string(field), ", and takes only uint8");
    const std::uint64_t size = layout.shape[0] * shm::item_bytes(field);
    call.running.hold_memory(call.running.held_memory() + size);
    std::vector<std::byte>& copy = copies.emplace_back(size);
    if (size > 0) ops::convert_faithfully(copy.data(), field.dtype, bytes, layout.dtype);
    bytes = copy;
  }
  return {{bytes}, bytes.size(), checked_lengths(field, given)};
}

}  // namespace

BindingPtr find_table(const CallContext& call, const std::string& address) {
  return call.store.registry().find(std::string_view(address).substr(0, address.find(':')),
                                    EntryKind::kTable);
}

void read_rows(const CallContext& call, BindingPtr table, const Selection& selection,
               const std::function<void(std::uint64_t)>& describe, FieldStream::Send send) {
  FieldStream stream(call, std::move(send));
  with_context([&] { return quote(selection.address); },
               [&] {
                 AttachedTable attached(call, std::move(table), selection.address);
                 stream_rows(attached, selection, describe, stream);
                 attached.data.attachments.check_intact();
               });
  stream.finish();
}

std::uint64_t append_rows(const CallContext& call, const std::string& name,
                          std::span<const FieldValues> fields,
                          std::optional<std::uint64_t> if_appended) {
  AttachedTable table(call, open_as(call, name, EntryKind::kTable), name);
  std::vector<std::string_view> keys;
  keys.reserve(table.spec.fields.size());
  for (const Field& field : table.spec.fields) keys.push_back(field.key);
  std::vector<shm::NewValues> columns(keys.size());
  std::deque<std::vector<std::byte>> copies;
  for_each_field(keys, fields, [&](std::size_t index, const FieldValues& given) {
    columns[index] = checked_column(call, table.spec.fields[index], given, copies);
  });
  const std::uint64_t count = shm::count_new_rows(table.spec.fields, columns);

  table.lock(shm::Mode::kWrite);
  const std::uint64_t first = table.rows.rows().end;
  if (if_appended && *if_appended != first) {
    fail(ErrorCode::kConflict, first, " rows have been appended, but ", *if_appended,
         " were expected");
  }
  if (count == 0) return first;
  if (const auto needed = table.rows.missing_room(columns, count)) {
    table.rows.note_present(call.running.with_room(
        [&] { return call.store.allocator().grow_table(table.binding->lease, *needed); }));
  }
  if (is_interrupted()) throw Interrupted();
  table.rows.append(columns, count);
  table.data.attachments.check_intact();
  return first;
}

std::uint64_t await_rows(const CallContext& call, BindingPtr table, const std::string& address,
                         std::optional<std::uint64_t> more_than) {
  const AttachedTable attached(call, std::move(table), address);
  fields_at(attached.spec, address);
  const Deadline deadline(call.client.time_left());
  while (more_than &&
         !attached.rows.await_appended(std::min(*more_than, kMaxBytes) + 1,
                                       Deadline(deadline.remaining(kInterruptInterval)))) {
    attached.data.attachments.check_intact();
    attached.data.attachments.check_current(attached.target);
    if (deadline.should_give_up()) {
      fail(ErrorCode::kTimeout, quote(address), " has still had only ", attached.rows.rows().end,
           " rows");
    }
  }
  const std::uint64_t appended = attached.rows.rows().end;
  attached.data.attachments.check_intact();
  return appended;
}

}  // namespace tensord::server
