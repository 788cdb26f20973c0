// The layout of a table in its segment's data area. It is part of the segment's format, and a test
// pins it.
//
//   TableHead | Region[region_count] | padding | region 0 | region 1 | ...
//
// Each field has a region for its values. If its rows differ in length, the region before that has
// their offsets: an i64 for the start of each row and one for the end of the last, which count
// items. This is Arrow's layout.
//
// A region has addresses for all that it could ever hold, so nothing moves. Only its first
// `present_bytes` have memory, which the daemon adds on request.
//
// Rows are numbered in the order of their appends. A ring keeps row r at position r % positions.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "core/contents.h"
#include "shm/format.h"

namespace tensord::shm {

inline constexpr std::size_t kMaxTableFields = 4096;
inline constexpr std::uint64_t kRegionAlignment = 64 << 10;  // The largest size of a page.

// Appenders take this lock. Field i has lock 1 + i, which only its tensors take, for reading.
inline constexpr std::uint32_t kAppendLock = 0;

struct alignas(64) TableHead {
  std::atomic<std::uint64_t> appended;  // The rows so far. Storing it commits an append.
  std::atomic<std::uint64_t> floor;     // In a ring: earlier rows may have been overwritten.
  std::atomic<std::uint32_t> signal;    // As in futex.h, for `appended`.
  std::uint32_t region_count;
};

// It ends where the next begins, or with the data area.
struct Region {
  std::uint64_t byte_offset = 0;
  std::uint64_t present_bytes = 0;  // Whole pages. An appender raises it, atomically.
};

constexpr std::uint64_t table_head_bytes(std::size_t region_count) {
  return sizeof(TableHead) + region_count * sizeof(Region);
}

// Of a fixed field's row, or of an item in any other's. The field's shape has been checked.
inline std::uint64_t item_bytes(const Field& field) {
  return numel(field.shape) * element_size(field.dtype);
}

// Where a table's fields are, which follows from its description alone.
struct TableLayout {
  struct Place {
    std::uint64_t item_bytes = 0;
    std::size_t values = 0;  // These two are indices of regions.
    std::optional<std::size_t> offsets{};
  };

  // Refuses a description that no table can have.
  explicit TableLayout(const TableSpec& spec);

  std::size_t region_count() const noexcept { return starts.size() - 1; }
  std::uint64_t region_bytes(std::size_t region) const noexcept {
    return starts[region + 1] - starts[region];
  }
  std::uint64_t data_bytes() const noexcept { return starts.back(); }
  std::uint32_t lock_count() const noexcept {
    return 1 + static_cast<std::uint32_t>(places.size());
  }

  std::vector<Place> places;          // For each field.
  std::vector<std::uint64_t> starts;  // Of each region, and then the end of the last.
  // How many rows there are addresses for. In a ring it is above the capacity, so that most appends
  // overwrite only rows that have been dropped already.
  std::uint64_t positions = 0;
};

// Refuses a description that does not fit its segment.
void check_table(const TableSpec& spec, const Header& header);

}  // namespace tensord::shm
