// The layout of an undo log, which follows the data of an atomic segment. A test pins it.
//
//   LogHead | PageMarks[pages] | LogRecord[records] | padding | saved blocks
//
// Whatever counts in it names the transaction by a stamp that is never used again. So any bytes are
// a valid initial state, and nothing is cleared between transactions.
#pragma once

#include "shm/format.h"

namespace tensord::shm {

// The data is saved in aligned blocks, of which none belongs to two storages.
inline constexpr std::uint64_t kBlockBytes = 64;
inline constexpr std::uint64_t kBlocksPerPage = 64;

struct alignas(kBlockBytes) LogHead {
  std::atomic<std::uint64_t> stamp;
  std::atomic<std::uint64_t> commit;  // The seal of the version that ends the transaction.
  // Where the writer goes on. Recovery does not use them.
  std::atomic<std::uint64_t> record_count;
  std::atomic<std::uint64_t> block_count;
};

// Which of a page's blocks have a record. Recovery does not use these either.
struct PageMarks {
  std::uint64_t stamp;  // With any other than the head's, none has.
  std::uint64_t bits;
};

// A run of blocks in one page, whose old bytes follow those of the record before. The seal is a
// hash, which says that this is the end of the list, or that the run is reserved, or that it is
// saved and has that checksum. So each step is one store, and any other value is damage.
struct LogRecord {
  static constexpr int kCountBits = 7;

  std::atomic<std::uint64_t> blocks;  // `first << kCountBits | count`
  std::atomic<std::uint64_t> seal;
};

// SplitMix64's step, from a state that depends on both.
constexpr std::uint64_t hash_pair(std::uint64_t hash, std::uint64_t value) noexcept {
  std::uint64_t x = hash + (value + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

constexpr std::uint64_t end_seal(std::uint64_t stamp, std::uint64_t record) noexcept {
  return hash_pair(stamp, record);
}
constexpr std::uint64_t reserved_seal(std::uint64_t stamp, std::uint64_t record,
                                      std::uint64_t blocks) noexcept {
  return hash_pair(end_seal(stamp, record), blocks);
}
constexpr std::uint64_t saved_seal(std::uint64_t reserved, std::uint64_t checksum) noexcept {
  return hash_pair(reserved, checksum);
}
constexpr std::uint64_t commit_seal(std::uint64_t stamp, std::uint64_t version) noexcept {
  return hash_pair(~stamp, version);
}

// The sizes of a log's parts.
struct LogLayout {
  explicit constexpr LogLayout(const Header& header) noexcept
      : data_blocks(header.data_bytes / kBlockBytes), room(header.undo_bytes / kBlockBytes) {}

  constexpr bool has_room_for_all() const noexcept { return room == data_blocks; }

  // A record for each block would add a quarter to the log. One with room for all does with fewer:
  // a transaction that would pass this number saves all the rest, which is one record for each gap.
  constexpr std::uint64_t most_separate_records() const noexcept {
    return has_room_for_all() ? data_blocks / 32 + 64 : room;
  }
  constexpr std::uint64_t most_records() const noexcept {
    return has_room_for_all() ? 2 * most_separate_records() + data_blocks / kBlocksPerPage + 1
                              : room;
  }

  // In bytes, from the head.
  constexpr std::uint64_t records_offset() const noexcept {
    return sizeof(LogHead) + data_blocks / kBlocksPerPage * sizeof(PageMarks);
  }
  constexpr std::uint64_t blocks_offset() const noexcept {
    const std::uint64_t end = records_offset() + (most_records() + 1) * sizeof(LogRecord);
    return (end + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  }
  constexpr std::uint64_t bytes() const noexcept { return blocks_offset() + room * kBlockBytes; }

  std::uint64_t data_blocks;
  std::uint64_t room;  // For so many saved blocks.
};

}  // namespace tensord::shm
