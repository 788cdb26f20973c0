// A segment's table of readers. To read, a session claims a record that covers the locks that it
// wants, and then confirms with each StorageLock that no writer was there first.
#pragma once

#include <chrono>
#include <memory>

#include "shm/segment.h"

namespace tensord::shm {

// The `since` of a lock that is taken now, and the age of one.
std::uint32_t now_seconds() noexcept;
std::chrono::seconds seconds_since(std::uint32_t since) noexcept;

// Records go by their index, since one process may have several mappings of a segment.
using RecordIndex = std::uint32_t;

// The record's bit in a cell's two masks of readers.
constexpr std::uint64_t group_bit(RecordIndex record) noexcept {
  return std::uint64_t{1} << (record / kRecordsPerGroup);
}

// Whether a record with that range covers the lock `index`, whose cell is `cell`.
inline bool covers(ReadRange range, RecordIndex record, const LockCell& cell,
                   std::uint32_t index) noexcept {
  return range.contains(index) && (range.count != ReadRange::kScattered ||
                                   (cell.scattered_readers.load() & group_bit(record)) != 0);
}

// A record for `count` consecutive locks. Throws if the table is full.
RecordIndex claim_record(const Segment& segment, SessionId self, std::uint32_t first,
                         std::uint32_t count);

void release_record(const Segment& segment, RecordIndex record) noexcept;

// Frees the record if `owner` has it and is dead, and returns whether that is dead.
bool reap_record(const Segment& segment, RecordIndex record, SessionId owner) noexcept;

// A record for any number of locks that are not neighbours. It starts with none of them.
class ScatteredRecord {
 public:
  // For locks from `first` on. Null if the 64 records that can serve are all taken.
  static std::shared_ptr<ScatteredRecord> try_claim(std::shared_ptr<const Segment> segment,
                                                    SessionId self, std::uint32_t first);

  explicit ScatteredRecord(std::shared_ptr<const Segment> segment) : segment_(std::move(segment)) {}
  ScatteredRecord(const ScatteredRecord&) = delete;
  ScatteredRecord& operator=(const ScatteredRecord&) = delete;
  ~ScatteredRecord();

  RecordIndex index() const noexcept { return index_; }
  void add(std::uint32_t lock) const noexcept;
  void remove(std::uint32_t lock) const noexcept;

 private:
  std::shared_ptr<const Segment> segment_;
  RecordIndex index_ = 0;
  std::uint32_t generation_ = 0;  // Of the process that has the record, once there is one.
};

}  // namespace tensord::shm
