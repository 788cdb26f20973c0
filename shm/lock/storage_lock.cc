#include "shm/lock/storage_lock.h"

#include <bit>
#include <ctime>
#include <thread>

#include "core/fail.h"
#include "os/futex.h"
#include "shm/lock/wait_line.h"

// Atomics are sequentially consistent unless marked. Readers and writers each announce themselves
// and then look for the other, which is sound only under that order.

namespace tensord::shm {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// A few microseconds: longer than most critical sections, shorter than a sleep and a wake.
constexpr int kSpins = 100;

// Nobody wakes wait() when a writer comes and dies, so it looks this often.
constexpr std::chrono::milliseconds kIdleProbeInterval = kInterruptInterval;

SessionId owner_of(std::uint64_t word) noexcept { return word >> kOwnerShift; }

std::uint32_t now_seconds() noexcept {
  return static_cast<std::uint32_t>(std::time(nullptr)) & kSecondsMask;
}

// Frees the record if its owner is dead. Ids are never reused, so a slow caller's CAS fails.
bool reap_if_dead(const Segment& segment, ReaderRecord& record, SessionId owner) noexcept {
  if (segment.liveness().is_alive(owner)) return false;
  if (record.owner.compare_exchange_strong(owner, 0)) segment.liveness().count_recovery();
  return true;
}

// The owner of the record if it covers the slot, else 0.
SessionId reader_of(const ReaderRecord& record, std::uint32_t slot) noexcept {
  const SessionId owner = record.owner.load();
  if (owner == 0) return 0;
  const std::uint64_t range = record.range.load();
  return range == 0 || ReadRange::unpack(range).contains(slot) ? owner : 0;
}

}  // namespace

std::chrono::seconds seconds_since(std::uint32_t since) noexcept {
  const std::uint32_t age = (now_seconds() - since) & kSecondsMask;
  return std::chrono::seconds(age > kSecondsMask / 2 ? 0 : age);  // The clock was set back.
}

ReaderRecord& claim_reader_record(const Segment& segment, SessionId self, std::uint32_t first) {
  const std::uint64_t range = ReadRange{first, 1, now_seconds()}.pack();
  // Threads start at different records, so that readers seldom share a cache line.
  const std::uint64_t start =
      (self ^ reinterpret_cast<std::uintptr_t>(__builtin_thread_pointer())) * 0x9E3779B97F4A7C15 >>
      32;
  for (const bool reap_dead : {false, true}) {
    for (std::uint32_t i = 0; i < kReaderRecords; ++i) {
      ReaderRecord& record = segment.readers()[(start + i) % kReaderRecords];
      SessionId owner = record.owner.load(kRelaxed);
      if (owner != 0 && !(reap_dead && reap_if_dead(segment, record, owner))) continue;
      owner = 0;
      if (!record.owner.compare_exchange_strong(owner, self)) continue;
      if (record.range.load(kRelaxed) == 0) [[likely]] {
        record.range.store(range, kRelaxed);
      } else {
        record.range.store(range);  // A dead owner left its range, so the claim announced nothing.
      }
      return record;
    }
  }
  fail(ErrorCode::kOutOfMemory, "all ", kReaderRecords,
       " read locks of its segment are held; release some, or spread the readers over copies");
}

void release_reader_record(const Segment& segment, ReaderRecord& record) noexcept {
  const ReadRange range = ReadRange::unpack(record.range.load(kRelaxed));
  record.range.store(0, std::memory_order_release);
  record.owner.store(0, std::memory_order_release);
  const std::uint32_t end = std::min(range.first + range.count, segment.lock_count());
  for (std::uint32_t index = range.first; index < end; ++index) {
    LockCell& slot = segment.cell(index);
    if (owner_of(slot.writer.load()) != 0) notify(slot.signal);
  }
}

bool StorageLock::lock_write(SessionId self, LazyDeadline& deadline) noexcept {
  if (!(WaitLine::is_open(slot_) && try_own_word(self)) &&
      !contend(deadline.get(), [&] { return try_own_word(self); })) {
    return false;
  }
  slot_.since.store(now_seconds(), kRelaxed);
  if (!has_readers(false) || drain_readers(deadline.get())) return true;
  unlock_write();
  return false;
}

void StorageLock::begin_writing() noexcept {
  slot_.writer.store(slot_.writer.load(kRelaxed) | kWriting, kRelaxed);
  // Death stops a thread between two instructions, and all its earlier stores land. So the mark
  // precedes the data if the compiler keeps it there.
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

void mark_torn(LockCell& slot) noexcept { slot.writer.fetch_or(kTorn); }

void clear_torn(LockCell& slot) noexcept {
  slot.writer.store(slot.writer.load(kRelaxed) & ~kTorn, std::memory_order_release);
}

void StorageLock::unlock_write() noexcept {
  const std::uint64_t word = slot_.writer.load(kRelaxed);
  // Death after the new version but before the release tears whole data, which errs safely.
  if ((word & kWriting) != 0) {
    slot_.version.store(slot_.version.load(kRelaxed) + 1, std::memory_order_release);
  }
  slot_.writer.store(word & kTorn, std::memory_order_release);
  notify(slot_.signal);
}

bool StorageLock::lock_read(ReaderRecord& record, LazyDeadline& deadline) noexcept {
  ReadRange before = ReadRange::unpack(record.range.load(kRelaxed));
  if (before.contains(index_)) {  // The claim has announced us.
    if (WaitLine::is_open(slot_) && confirm_read(record)) [[likely]]
      return true;
    before = {kMaxLocks, 0, before.since};  // Nothing, but not 0.
    retract_read(record, before);
  } else if (WaitLine::is_open(slot_) && try_read(record, before)) {
    return true;
  }
  return contend(deadline.get(), [&] { return try_read(record, before); });
}

bool StorageLock::is_torn() noexcept {
  reap_dead_writer();
  return is_marked_torn();
}

bool StorageLock::wait(std::uint64_t newer_than, const Deadline& deadline) noexcept {
  for (int spin = 0; spin < kSpins && version() <= newer_than; ++spin) cpu_relax();
  while (!is_torn() && version() <= newer_than) {
    if (deadline.should_give_up()) return false;
    const std::uint32_t armed = arm(slot_.signal);
    const std::uint64_t word = slot_.writer.load();
    if ((word & kTorn) != 0 || version() > newer_than) break;
    futex_wait(slot_.signal, armed,
               deadline.remaining(owner_of(word) != 0 ? kProbeInterval : kIdleProbeInterval));
  }
  return true;
}

std::vector<Holder> StorageLock::holders() const {
  std::vector<Holder> holders;
  const Liveness& liveness = segment_.liveness();
  for (const ReaderRecord& record : segment_.readers()) {
    const SessionId reader = reader_of(record, index_);
    if (reader == 0 || !liveness.is_alive(reader)) continue;
    holders.push_back({reader, false, seconds_since(ReadRange::unpack(record.range.load()).since)});
  }
  // A pending writer that still waits for readers holds nothing yet.
  const std::uint64_t word = slot_.writer.load();
  if (owner_of(word) != 0 && (holders.empty() || (word & kWriting) != 0) &&
      liveness.is_alive(owner_of(word))) {
    holders = {{owner_of(word), true, seconds_since(slot_.since.load())}};
  }
  return holders;
}

bool StorageLock::try_own_word(SessionId self) noexcept {
  std::uint64_t word = slot_.writer.load(kRelaxed);
  return owner_of(word) == 0 &&
         slot_.writer.compare_exchange_strong(word, self << kOwnerShift | (word & kTorn));
}

bool StorageLock::try_read(ReaderRecord& record, ReadRange before) noexcept {
  if (owner_of(slot_.writer.load(kRelaxed)) != 0) return false;
  const ReadRange after = before.count == 0
                              ? ReadRange{index_, 1, now_seconds()}
                              : ReadRange{before.first, before.count + 1, before.since};
  record.range.store(after.pack());
  if (confirm_read(record)) return true;
  retract_read(record, before);
  return false;
}

// With the record covering this slot: whether no writer was there first.
bool StorageLock::confirm_read(const ReaderRecord& record) noexcept {
  const auto position = static_cast<std::size_t>(&record - segment_.readers().data());
  const std::uint64_t group = std::uint64_t{1} << (position / kRecordsPerGroup);
  while (true) {
    if ((slot_.reader_groups.load() & group) == 0) slot_.reader_groups.fetch_or(group);
    if (owner_of(slot_.writer.load()) != 0) return false;
    // A writer that scanned before our record was there may since have cleared the bit and left.
    // Any later one finds the record and leaves the bit alone.
    if ((slot_.reader_groups.load() & group) != 0) return true;
  }
}

void StorageLock::retract_read(ReaderRecord& record, ReadRange before) noexcept {
  record.range.store(before.pack());
  notify(slot_.signal);  // A writer may have seen us.
}

template <typename Attempt>
[[gnu::noinline]] bool StorageLock::contend(const Deadline& deadline,
                                            const Attempt& attempt) noexcept {
  for (int spin = 0; spin < kSpins && WaitLine::is_open(slot_); ++spin) {
    cpu_relax();
    if (attempt()) return true;
  }
  WaitLine line(slot_);
  for (Deadline next_probe(kNoWait);;) {
    // The last attempt jumps the line: nobody times out on a free lock.
    const bool last = deadline.should_give_up();
    if (last || next_probe.expired()) {
      reap_dead_writer();
      next_probe = Deadline(kProbeInterval / 2);
    }
    if ((line.advance() || last) && attempt()) return true;
    if (last) return false;
    line.sleep(deadline);
  }
}

[[gnu::noinline]] bool StorageLock::drain_readers(const Deadline& deadline) noexcept {
  for (int spin = 0; spin < kSpins; ++spin) {
    cpu_relax();
    if (!has_readers(false)) return true;
  }
  while (true) {
    const bool last = deadline.should_give_up();
    const std::uint32_t armed = arm(slot_.signal);
    if (!has_readers(true)) return true;
    if (last) return false;
    futex_wait(slot_.signal, armed, deadline.remaining(kProbeInterval));
  }
}

bool StorageLock::has_readers(bool reap_dead) noexcept {
  const std::uint64_t groups = slot_.reader_groups.load();
  if (groups == 0) [[likely]]
    return false;
  for (std::uint64_t left = groups; left != 0; left &= left - 1) {
    const auto group = static_cast<std::size_t>(std::countr_zero(left));
    for (ReaderRecord& record :
         segment_.readers().subspan(group * kRecordsPerGroup, kRecordsPerGroup)) {
      const SessionId reader = reader_of(record, index_);
      if (reader != 0 && !(reap_dead && reap_if_dead(segment_, record, reader))) return true;
    }
  }
  slot_.reader_groups.fetch_and(~groups);
  return false;
}

void StorageLock::reap_dead_writer() noexcept {
  std::uint64_t word = slot_.writer.load();
  if (owner_of(word) == 0 || segment_.liveness().is_alive(owner_of(word))) return;
  if (const ExternalData* const external = segment_.external();
      external != nullptr && (slot_.writer.load() & kWriting) != 0) {
    is_interrupted();  // We go on regardless, but an Interrupter learns that we sleep.
    std::this_thread::sleep_for(external->grace);
  }
  // One CAS from the word that we probed: a slower recoverer fails here rather than tearing
  // repaired data. If the owner changed phase just before it died, the next round sees that.
  const SessionId dead = owner_of(word);
  while (owner_of(word) == dead) {
    const std::uint64_t freed = (word & (kWriting | kTorn)) != 0 ? kTorn : 0;
    if (!slot_.writer.compare_exchange_strong(word, freed)) continue;
    notify(slot_.signal);
    return segment_.liveness().count_recovery();
  }
}

}  // namespace tensord::shm
