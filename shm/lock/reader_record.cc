#include "shm/lock/reader_record.h"

#include <ctime>

#include "core/fail.h"

// Atomics are sequentially consistent unless marked.

namespace tensord::shm {
namespace {

bool try_claim_record(const Segment& segment, RecordIndex index, SessionId self,
                      std::uint64_t range, bool reaps) noexcept {
  ReaderRecord& record = segment.readers()[index];
  SessionId owner = record.owner.load(std::memory_order_relaxed);
  if (owner != 0 && !(reaps && reap_record(segment, index, owner))) return false;
  owner = 0;
  if (!record.owner.compare_exchange_strong(owner, self)) return false;
  if (record.range.load(std::memory_order_relaxed) == 0) [[likely]] {
    record.range.store(range, std::memory_order_relaxed);
  } else {
    record.range.store(range);  // A dead owner left its range, so the claim announced nothing.
  }
  return true;
}

[[gnu::noinline]] RecordIndex claim_any_record(const Segment& segment, RecordIndex start,
                                               SessionId self, std::uint64_t range) {
  for (const bool reaps : {false, true}) {
    for (std::uint32_t i = 0; i < kReaderRecords; ++i) {
      const RecordIndex index = (start + i) % kReaderRecords;
      if (try_claim_record(segment, index, self, range, reaps)) return index;
    }
  }
  fail(ErrorCode::kOutOfMemory, "all ", kReaderRecords,
       " read locks of its segment are held; release some, or spread the readers over copies");
}

}  // namespace

std::uint32_t now_seconds() noexcept {
  return static_cast<std::uint32_t>(std::time(nullptr)) & kSecondsMask;
}

std::chrono::seconds seconds_since(std::uint32_t since) noexcept {
  const std::uint32_t age = (now_seconds() - since) & kSecondsMask;
  return std::chrono::seconds(age > kSecondsMask / 2 ? 0 : age);  // The clock was set back.
}

RecordIndex claim_record(const Segment& segment, SessionId self, std::uint32_t first,
                         std::uint32_t count) {
  const ReadRange range{first, count, now_seconds()};
  // Threads start at different records, so that readers seldom share a cache line.
  const std::uint64_t hash =
      (self ^ reinterpret_cast<std::uintptr_t>(__builtin_thread_pointer())) * 0x9E3779B97F4A7C15;
  const auto start = static_cast<RecordIndex>((hash >> 32) % kReaderRecords);
  if (try_claim_record(segment, start, self, range.pack(), false)) [[likely]]
    return start;
  return claim_any_record(segment, start, self, range.pack());
}

void release_record(const Segment& segment, RecordIndex record) noexcept {
  ReaderRecord& ours = segment.readers()[record];
  ours.range.store(0, std::memory_order_release);
  ours.owner.store(0, std::memory_order_release);
}

bool reap_record(const Segment& segment, RecordIndex record, SessionId owner) noexcept {
  if (segment.liveness().is_alive(owner)) return false;
  // Ids are never reused, so a slow caller's CAS fails.
  if (segment.readers()[record].owner.compare_exchange_strong(owner, 0))
    segment.liveness().count_recovery();
  return true;
}

std::shared_ptr<ScatteredRecord> ScatteredRecord::try_claim(std::shared_ptr<const Segment> segment,
                                                            SessionId self, std::uint32_t first) {
  auto record = std::make_shared<ScatteredRecord>(std::move(segment));
  const Segment& mapped = *record->segment_;
  const ReadRange range{first, ReadRange::kScattered, now_seconds()};
  for (; record->index_ < kReaderRecords; record->index_ += kRecordsPerGroup) {
    if (!try_claim_record(mapped, record->index_, self, range.pack(), true)) continue;
    record->generation_ = fork_generation();
    for (std::uint32_t lock = first; lock < mapped.lock_count(); lock = mapped.next_cell(lock)) {
      // What a dead owner of the record has left would hold up writers for nothing.
      if (covers(range, record->index_, mapped.cell(lock), lock)) record->remove(lock);
    }
    return record;
  }
  return nullptr;
}

ScatteredRecord::~ScatteredRecord() {
  if (generation_ == fork_generation()) release_record(*segment_, index_);
}

void ScatteredRecord::add(std::uint32_t lock) const noexcept {
  segment_->cell(lock).scattered_readers.fetch_or(group_bit(index_));
}

void ScatteredRecord::remove(std::uint32_t lock) const noexcept {
  segment_->cell(lock).scattered_readers.fetch_and(~group_bit(index_));
}

}  // namespace tensord::shm
