// The layout of a segment. Processes of different releases map the same bytes, so any change that
// an older one would misread needs a new format. A test pins every offset.
//
//   Header | ReaderRecord[kReaderRecords] | LockCell[lock_count] | padding | data | undo log
//
// Apart from the header, all zeros is the initial state. Only an *atomic* segment has an undo log
// (shm/undo/log_format.h). All its storages are under its first lock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <ctime>

namespace tensord::shm {

using SegmentId = std::uint64_t;  // Random, not 0, and never used again.
using SessionId = std::uint64_t;  // 60 random bits, not 0.

inline constexpr std::array<char, 8> kMagic = {'t', 'e', 'n', 's', 'o', 'r', 'd', '\0'};
// Only an atomic segment has the second, so that a release which would not log refuses it. The
// daemon changes either to the third when it *seals* a bundle, to which nobody may write from then
// on.
inline constexpr std::uint32_t kPlainFormat = 1;
inline constexpr std::uint32_t kAtomicFormat = 2;
inline constexpr std::uint32_t kSealedFormat = 3;
// A table's segment, whose data area is mostly holes. See shm/table/table_format.h.
inline constexpr std::uint32_t kTableFormat = 4;
// A broadcast channel's. See shm/channel/audience.h.
inline constexpr std::uint32_t kBroadcastFormat = 5;
inline constexpr std::uint32_t kNewestFormat = kBroadcastFormat;

// How a tensor or a bundle lost its name. A daemon of 0.1.0 writes kDeleted for the first two.
// Only a header has kPurged, and a slab's then speaks for all its names.
enum Retirement : std::uint32_t { kDeleted = 1, kReplaced = 2, kPurged = 3 };

// What a header has room for of a bundle's version. It is never 0.
constexpr std::uint32_t short_version(std::uint64_t version) noexcept {
  return static_cast<std::uint32_t>(version % UINT32_MAX) + 1;
}

// Written by the daemon before anyone maps the segment. Only `format_version`, `retired`, `epoch`
// and `reinstated_as` change later.
struct Header {
  std::array<char, 8> magic = kMagic;
  std::uint32_t format_version = kPlainFormat;
  std::uint32_t lock_count = 0;
  SegmentId id = 0;
  std::uint64_t data_offset = 0;  // A multiple of the page size.
  std::uint64_t data_bytes = 0;   // Likewise, and not 0.
  std::uint32_t retired = 0;      // A Retirement, once its one name has gone.
  std::uint32_t is_sparse = 0;    // 1 for the slabs that shm/holds.h describes.
  std::uint32_t epoch = 0;        // Of those too.
  // Once a rollback has given a bundle its name back, and cleared `retired`: its short_version().
  std::uint32_t reinstated_as = 0;
  std::uint64_t undo_bytes = 0;  // How much of the data its log can hold. 0 unless it is atomic.
};

// One session's read lock on a run of consecutive locks, or on some of those from its start on.
struct ReaderRecord {
  std::atomic<SessionId> owner;  // 0 if the record is free.
  // A packed ReadRange. In an owned record, 0 stands for every lock: it is so for one instruction
  // after the claim, which lets that one atomic operation also announce the reader.
  std::atomic<std::uint64_t> range;
};

inline constexpr std::uint32_t kReaderRecords = 1024;
inline constexpr std::uint32_t kRecordsPerGroup = kReaderRecords / 64;

inline constexpr int kLockIndexBits = 22;
inline constexpr std::uint32_t kMaxLocks = (1U << kLockIndexBits) - 1;
inline constexpr std::uint32_t kSecondsMask = (1U << 24) - 1;

// Packed, it is 20 bits of `first`, 20 of `count` and 24 of `since`. One that does not fit has 20
// ones, then 22 bits each of `first` and `count`. Only a segment of 2^20 locks or more needs that,
// which release 0.1.0 refuses to map.
struct ReadRange {
  // As a count: the record covers those locks whose cells name it in `scattered_readers`. To a
  // release that lacks that field it covers all from `first` on, which errs safely.
  static constexpr std::uint32_t kScattered = kMaxLocks;

  static constexpr int kNarrowBits = 20;
  static constexpr std::uint32_t kNarrowOnes = (1U << kNarrowBits) - 1;

  std::uint32_t first = 0;
  std::uint32_t count = 0;
  std::uint32_t since = 0;  // Seconds of the real-time clock, modulo 2^24. Only for messages.

  static ReadRange unpack(std::uint64_t word) noexcept {
    const auto field = [word](int shift) { return static_cast<std::uint32_t>(word >> shift); };
    if ((field(0) & kNarrowOnes) == kNarrowOnes) [[unlikely]] {
      return {field(kNarrowBits) & kMaxLocks, field(kNarrowBits + kLockIndexBits),
              static_cast<std::uint32_t>(std::time(nullptr)) & kSecondsMask};
    }
    const std::uint32_t count = field(kNarrowBits) & kNarrowOnes;
    return {field(0) & kNarrowOnes, count == kNarrowOnes ? kScattered : count,
            field(2 * kNarrowBits)};
  }
  constexpr std::uint64_t pack() const noexcept {
    if (first >= kNarrowOnes || (count >= kNarrowOnes && count != kScattered)) [[unlikely]] {
      return kNarrowOnes | std::uint64_t{first} << kNarrowBits |
             std::uint64_t{count} << (kNarrowBits + kLockIndexBits);
    }
    return first | std::uint64_t{count & kNarrowOnes} << kNarrowBits |
           std::uint64_t{since} << (2 * kNarrowBits);
  }
  constexpr bool contains(std::uint32_t index) const noexcept { return index - first < count; }
};

inline constexpr int kOwnerShift = 4;
inline constexpr std::uint64_t kWriting = 1;
inline constexpr std::uint64_t kTorn = 2;
inline constexpr std::uint64_t kMended = 4;  // The owner's release will clear kTorn.
inline constexpr std::uint64_t kFailed = 8;  // In an atomic segment: the release will roll back.

// Who has a storage's write lock, and whether the data is whole: `session << kOwnerShift | flags`.
// An owner without kWriting is *pending*: it keeps everyone else out but has not touched the data.
struct WriterWord {
  std::uint64_t bits = 0;

  constexpr SessionId owner() const noexcept { return bits >> kOwnerShift; }
  constexpr bool is_writing() const noexcept { return (bits & kWriting) != 0; }
  constexpr bool has_failed() const noexcept { return (bits & kFailed) != 0; }
  constexpr bool is_torn() const noexcept { return (bits & kTorn) != 0; }

  // The word that follows this one.
  constexpr std::uint64_t taken_by(SessionId session) const noexcept {
    return session << kOwnerShift | (bits & kTorn);
  }
  constexpr std::uint64_t taken_over_by(SessionId session) const noexcept {
    return session << kOwnerShift | (bits & ((1 << kOwnerShift) - 1));
  }
  constexpr std::uint64_t released() const noexcept {
    return (bits & kMended) != 0 ? 0 : bits & kTorn;
  }
  constexpr std::uint64_t after_death() const noexcept {
    return is_writing() || is_torn() ? kTorn : 0;
  }
};

// The lock and version of one storage. Exclusion rests on `writer`, the two masks of readers and
// the reader records alone: any value in the other fields of the lock costs time at worst.
struct alignas(64) LockCell {
  WriterWord word(std::memory_order order = std::memory_order_seq_cst) const noexcept {
    return {writer.load(order)};
  }

  std::atomic<std::uint64_t> writer;  // A WriterWord.
  std::atomic<std::uint64_t> version;
  // Bit g is set if group g of the reader records may cover this lock. Readers set bits, and only
  // the owner of the writer word clears them.
  std::atomic<std::uint64_t> reader_groups;
  std::atomic<std::uint32_t> signal;    // A futex for releases. Odd if someone may be asleep.
  std::atomic<std::uint32_t> seat;      // A futex: the number of the first in line, or 0.
  std::atomic<std::uint32_t> arrivals;  // The last number drawn.
  std::atomic<std::uint32_t> since;     // When the writer came, as in ReadRange.
  // For a tensor in a slab, whose Header::retired cannot speak for it: a Retirement, once its name
  // has gone. The daemon writes it.
  std::atomic<std::uint32_t> retired;
  std::atomic<std::uint32_t> heartbeat;  // When the first in line last looked, in milliseconds.
  // Bit g is set if the first record of group g covers this lock, should its range be kScattered.
  // Only that record's owner changes the bit.
  std::atomic<std::uint64_t> scattered_readers;
  // 1 once a gRPC client may know the version, which it could later give as a condition.
  std::atomic<std::uint32_t> reported;
  std::atomic<std::uint16_t> is_blank;  // For a field of a channel: 1 if it is known to be zeros.
  // For the first field of a slot: how often its message has been delivered again, up to 65,535.
  std::atomic<std::uint16_t> redeliveries;
};

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

inline constexpr std::uint64_t kReadersOffset = sizeof(Header);
inline constexpr std::uint64_t kLocksOffset =
    kReadersOffset + kReaderRecords * sizeof(ReaderRecord);

}  // namespace tensord::shm
