#include "shm/table/table_data.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "ops/loop/bulk_copy.h"
#include "os/crash_point.h"
#include "os/futex.h"

namespace tensord::shm {
namespace {

constexpr std::uint64_t kOffsetBytes = sizeof(std::int64_t);

[[noreturn]] void fail_damaged(std::string_view what) {
  fail(ErrorCode::kUnavailable, "the table is damaged: ", what, " overwritten");
}

ByteSpan items_in(ByteSpan bytes, RowRange range, std::uint64_t item_bytes) {
  std::uint64_t end = 0;
  if (range.first > range.end || __builtin_mul_overflow(range.end, item_bytes, &end) ||
      end > bytes.size()) [[unlikely]]
    fail_damaged("its offsets or its number of rows were");
  return bytes.subspan(range.first * item_bytes, range.size() * item_bytes);
}

// Only once, so that what is checked is what is used.
std::uint64_t load_offset(const std::int64_t& offset) noexcept {
  return __atomic_load_n(&offset, __ATOMIC_RELAXED);
}

void copy_run(std::byte* to, ByteSpan from) noexcept {
  if (from.size() > ops::kBulkShareBytes) return ops::bulk_copy(to, from);
  std::ranges::copy(from, to);
}

}  // namespace

ByteSpan ColumnView::rows(RowRange range, std::uint64_t item_bytes) const {
  if (!offsets.empty())
    range = {load_offset(offsets[range.first]), load_offset(offsets[range.end])};
  return items_in(values, range, item_bytes);
}

std::uint64_t count_new_rows(std::span<const Field> fields, std::span<const NewValues> columns) {
  const auto count_of = [&](std::size_t i) -> std::uint64_t {
    return fields[i].kind == FieldKind::kFixed ? columns[i].bytes / item_bytes(fields[i])
                                               : columns[i].lengths.size();
  };
  const std::uint64_t count = count_of(0);
  for (std::size_t i = 1; i < fields.size(); ++i) {
    if (count_of(i) == count) continue;
    fail_invalid("field ", quote(fields[i].key), " has ", count_of(i), " rows, but field ",
                 quote(fields[0].key), " has ", count);
  }
  return count;
}

TableData::TableData(const TableSpec& spec, std::byte* writable, const std::byte* readable)
    : layout_(spec),
      capacity_(spec.capacity),
      writable_(writable),
      readable_(readable),
      head_(*reinterpret_cast<TableHead*>(writable)) {}

// The floor comes first, since it is never above a later count.
RowRange TableData::rows() const {
  const std::uint64_t floor = is_ring() ? head_.floor.load() : 0;
  const std::uint64_t end = head_.appended.load();
  if (floor > end || end > (is_ring() ? kMaxBytes : layout_.positions)) [[unlikely]]
    fail_damaged("its number of rows was");
  return {is_ring() ? std::max(floor, end - std::min(end, capacity_)) : 0, end};
}

ByteSpan TableData::row(std::size_t field, std::uint64_t row) const {
  const TableLayout::Place& place = layout_.places[field];
  const RowRange range = place.offsets ? RowRange{offset_of(place, row), offset_of(place, row + 1)}
                                       : RowRange{row, row + 1};
  return items(place.values, range, place.item_bytes);
}

ColumnView TableData::column(std::size_t field, RowRange rows) const {
  const TableLayout::Place& place = layout_.places[field];
  if (!place.offsets) return {items(place.values, rows, place.item_bytes)};
  static constexpr std::int64_t kZero = 0;  // An empty table has no memory for its first offset.
  const ByteSpan bytes = rows.end == 0
                             ? std::as_bytes(std::span(&kZero, 1))
                             : items(*place.offsets, {rows.first, rows.end + 1}, kOffsetBytes);
  const std::span offsets(reinterpret_cast<const std::int64_t*>(bytes.data()), rows.size() + 1);
  if (offsets.front() < 0 || !std::ranges::is_sorted(offsets)) fail_damaged("its offsets were");
  return {items(place.values, {0, load_offset(offsets.back())}, place.item_bytes), offsets};
}

void TableData::copy_rows(std::size_t field, std::span<const std::uint64_t> rows,
                          std::byte* to) const {
  if (rows.empty()) return;
  const TableLayout::Place& place = layout_.places[field];
  const std::uint64_t size = place.item_bytes;
  const std::uint64_t positions = layout_.positions;
  const std::uint64_t end = std::min(std::ranges::max(rows) + 1, positions);
  const std::byte* const values = items(place.values, {0, end}, size).data();
  const auto address = [&](std::uint64_t row) {
    return values + (row < positions ? row : row % positions) * size;
  };
  for (std::size_t i = 0; i < rows.size(); ++i, to += size) {
    if (i + ops::kRowsAhead < rows.size())
      ops::prefetch_row(address(rows[i + ops::kRowsAhead]), size);
    std::memcpy(to, address(rows[i]), size);
  }
}

bool TableData::has_kept(std::uint64_t row) const noexcept {
  std::atomic_thread_fence(std::memory_order_acquire);
  return !is_ring() || row >= head_.floor.load();
}

bool TableData::await_appended(std::uint64_t rows, const Deadline& deadline) const {
  while (this->rows().end < rows) {
    if (deadline.should_give_up()) return false;
    const std::uint32_t armed = arm(head_.signal);
    if (head_.appended.load() < rows)
      futex_wait(head_.signal, armed, deadline.remaining(kInterruptInterval));
  }
  return true;
}

// Tells `visit` of each region, and of where the new rows will end in it.
template <typename Visit>
void TableData::for_each_end(std::span<const NewValues> columns, std::uint64_t count,
                             const Visit& visit) const {
  const std::uint64_t first = rows().end;
  const std::uint64_t end = is_ring() ? std::min(first + count, layout_.positions) : first + count;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const TableLayout::Place& place = layout_.places[i];
    if (!place.offsets) {
      visit(place.values, end * place.item_bytes);
      continue;
    }
    visit(*place.offsets, (end + 1) * kOffsetBytes);
    const ByteSpan old = items(place.values, {0, offset_of(place, first)}, place.item_bytes);
    visit(place.values, old.size() + columns[i].bytes);
  }
}

std::optional<std::vector<std::uint64_t>> TableData::missing_room(
    std::span<const NewValues> columns, std::uint64_t count) const {
  bool has_addresses = is_ring() || count <= layout_.positions - rows().end;
  bool has_memory = true;
  for_each_end(columns, count, [&](std::size_t region, std::uint64_t end) {
    has_addresses = has_addresses && end <= layout_.region_bytes(region);
    has_memory = has_memory && end <= present_bytes(region);
  });
  if (!has_addresses) {
    fail(ErrorCode::kOutOfMemory,
         "the table would outgrow the limit that its store had when it was created; raise "
         "--memory-limit, and copy it into a new table");
  }
  if (has_memory) return std::nullopt;
  std::vector<std::uint64_t> needed(layout_.region_count());
  for_each_end(columns, count,
               [&](std::size_t region, std::uint64_t end) { needed[region] = end; });
  return needed;
}

void TableData::note_present(std::span<const std::uint64_t> bytes) const {
  for (std::size_t region = 0; region < bytes.size(); ++region) {
    if (bytes[region] > present_bytes(region)) present_word(region).store(bytes[region]);
  }
}

std::uint64_t TableData::append(std::span<const NewValues> columns, std::uint64_t count) const {
  const std::uint64_t first = rows().end;
  const std::uint64_t end = first + count;
  if (is_ring() && end > layout_.positions) {
    // After a death the next append starts at `first` again, so the floor must not pass that.
    const std::uint64_t floor = std::min(end - layout_.positions, first);
    if (floor > head_.floor.load()) head_.floor.store(floor);
    std::atomic_thread_fence(std::memory_order_release);
  }
  for (std::size_t i = 0; i < columns.size(); ++i) {
    if (is_ring()) {
      write_in_ring(layout_.places[i], columns[i], {first, end});
    } else {
      write_at_end(layout_.places[i], columns[i], first);
    }
    crash_point("a column is appended");
  }
  head_.appended.store(end, std::memory_order_release);
  notify(head_.signal);
  return first;
}

void TableData::write_at_end(const TableLayout::Place& place, const NewValues& column,
                             std::uint64_t first) const {
  std::uint64_t item = place.offsets ? offset_of(place, first) : first;
  const std::uint64_t start = items(place.values, {0, item}, place.item_bytes).size();
  items(place.values, {start, start + column.bytes}, 1);
  std::byte* to = writable_ + layout_.starts[place.values] + start;
  for (const ByteSpan run : column.runs) copy_run(std::exchange(to, to + run.size()), run);
  if (!place.offsets) return;
  items(*place.offsets, {0, first + column.lengths.size() + 1}, kOffsetBytes);
  auto* offset =
      reinterpret_cast<std::uint64_t*>(writable_ + layout_.starts[*place.offsets]) + first;
  for (const std::uint64_t length : column.lengths) *++offset = item += length;
}

// Of more rows than the capacity, only the last are written.
void TableData::write_in_ring(const TableLayout::Place& place, const NewValues& column,
                              RowRange rows) const {
  const std::uint64_t skipped_rows = rows.size() - std::min(rows.size(), capacity_);
  const std::uint64_t size = layout_.positions * place.item_bytes;
  std::byte* const values = writable_ + layout_.starts[place.values];
  std::uint64_t to_skip = skipped_rows * place.item_bytes;
  std::uint64_t at = (rows.first + skipped_rows) % layout_.positions * place.item_bytes;
  for (ByteSpan run : column.runs) {
    const std::uint64_t skipped = std::min(to_skip, run.size());
    to_skip -= skipped;
    for (run = run.subspan(skipped); !run.empty();) {
      const ByteSpan part = run.first(std::min(run.size(), size - at));
      copy_run(values + at, part);
      at = at + part.size() == size ? 0 : at + part.size();
      run = run.subspan(part.size());
    }
  }
}

std::atomic_ref<std::uint64_t> TableData::present_word(std::size_t region) const noexcept {
  return std::atomic_ref(reinterpret_cast<Region*>(&head_ + 1)[region].present_bytes);
}

std::uint64_t TableData::present_bytes(std::size_t region) const noexcept {
  return std::min(present_word(region).load(), layout_.region_bytes(region));
}

// A look beyond what is present would allocate memory, or raise SIGBUS.
ByteSpan TableData::items(std::size_t region, RowRange range, std::uint64_t item_bytes) const {
  return items_in({readable_ + layout_.starts[region], present_bytes(region)}, range, item_bytes);
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): it is only for a field that has offsets
std::uint64_t TableData::offset_of(const TableLayout::Place& place, std::uint64_t row) const {
  if (row == 0) return 0;
  const ByteSpan bytes = items(*place.offsets, {row, row + 1}, kOffsetBytes);
  return load_offset(*reinterpret_cast<const std::int64_t*>(bytes.data()));
}
// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace tensord::shm
