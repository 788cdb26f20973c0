// A table's protocol: what happens to its rows in shared memory.
//
// An appender writes past the last row, where nobody looks, and then stores the new number of rows.
// So it needs no undo log: if it dies before that store, the next one writes over what it has left.
//
// In a ring, that place may still have old rows. The appender first raises the *floor* past them. A
// reader copies its rows, and then makes sure that none is below the floor.
//
// Any process can write anything to the segment, so each number is checked before it leads
// anywhere. Damage throws Unavailable.
#pragma once

#include <span>

#include "core/fail.h"
#include "os/deadline.h"
#include "shm/table/table_format.h"

namespace tensord::shm {

using ByteSpan = std::span<const std::byte>;

// By their numbers, and without `end`.
struct RowRange {
  std::uint64_t size() const noexcept { return end - first; }

  // The number of the row at an index, which may count from the end. Refuses one out of range.
  std::uint64_t at(std::int64_t index) const {
    const auto count = static_cast<std::int64_t>(size());
    if (index < -count || index >= count) [[unlikely]]
      fail_invalid("the index ", index, " is out of range for ", count, " rows");
    return first + static_cast<std::uint64_t>(index < 0 ? index + count : index);
  }

  std::uint64_t first = 0;
  std::uint64_t end = 0;
};

// One field of consecutive rows, in Arrow's layout.
struct ColumnView {
  // The values of some of them, counted from 0. It checks the offsets, which may be shared.
  ByteSpan rows(RowRange range, std::uint64_t item_bytes) const;

  ByteSpan values;
  std::span<const std::int64_t> offsets{};  // None for a fixed field. The first need not be 0.
};

// One field of the rows to append.
struct NewValues {
  std::vector<ByteSpan> runs;          // Joined, they are the values.
  std::uint64_t bytes = 0;             // Of all the runs.
  std::vector<std::uint64_t> lengths;  // Of each row, in items, unless the field is fixed.
};

// How many rows the columns have, one for each field. Refuses columns of unequal lengths.
std::uint64_t count_new_rows(std::span<const Field> fields, std::span<const NewValues> columns);

// One process's view of a table, in two mappings of its data area that outlive it. Thread-safe.
class TableData {
 public:
  TableData(const TableSpec& spec, std::byte* writable, const std::byte* readable);

  const TableLayout& layout() const noexcept { return layout_; }
  bool is_ring() const noexcept { return capacity_ != 0; }

  // --- For readers. They pass only rows from what rows() has returned.

  RowRange rows() const;

  // Whether a ring lacks rows that it would have, but for an append that is too large for its spare
  // positions. That one is either still running, or has died.
  bool is_shortened(RowRange rows) const noexcept {
    return is_ring() && rows.size() < std::min(rows.end, capacity_);
  }

  // For a growing table.
  ByteSpan row(std::size_t field, std::uint64_t row) const;
  ColumnView column(std::size_t field, RowRange rows) const;

  // For a fixed field.
  void copy_rows(std::size_t field, std::span<const std::uint64_t> rows, std::byte* to) const;

  // Whether the copies that this thread has made of that row and of later ones are whole.
  bool has_kept(std::uint64_t row) const noexcept;

  // Returns false if there are still fewer at the deadline.
  bool await_appended(std::uint64_t rows, const Deadline& deadline) const;

  // --- For the holder of the append lock, with `count` rows in each field's column.

  // The bytes that each region must have present, or nothing if all have them.
  std::optional<std::vector<std::uint64_t>> missing_room(std::span<const NewValues> columns,
                                                         std::uint64_t count) const;
  void note_present(std::span<const std::uint64_t> bytes) const;

  // Returns the number of the first.
  std::uint64_t append(std::span<const NewValues> columns, std::uint64_t count) const;

 private:
  std::atomic_ref<std::uint64_t> present_word(std::size_t region) const noexcept;
  std::uint64_t present_bytes(std::size_t region) const noexcept;
  ByteSpan items(std::size_t region, RowRange range, std::uint64_t item_bytes) const;
  std::uint64_t offset_of(const TableLayout::Place& place, std::uint64_t row) const;
  template <typename Visit>
  void for_each_end(std::span<const NewValues> columns, std::uint64_t count,
                    const Visit& visit) const;
  void write_at_end(const TableLayout::Place& place, const NewValues& column,
                    std::uint64_t first) const;
  void write_in_ring(const TableLayout::Place& place, const NewValues& column, RowRange rows) const;

  TableLayout layout_;
  std::uint64_t capacity_;
  std::byte* writable_;
  const std::byte* readable_;
  TableHead& head_;
};

}  // namespace tensord::shm
