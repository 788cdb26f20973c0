#include "shm/lock/storage_lock.h"

#include <bit>
#include <thread>

#include "os/crash_point.h"
#include "os/futex.h"
#include "shm/undo/undo_log.h"

// Atomics are sequentially consistent unless marked. Readers and writers each announce themselves
// and then look for the other, which is sound only under that order.

namespace tensord::shm {

bool StorageLock::try_write(SessionId self) const noexcept {
  WriterWord word = cell_.word(std::memory_order_relaxed);
  if (word.owner() != 0 || !cell_.writer.compare_exchange_strong(word.bits, word.taken_by(self)))
    return false;
  cell_.since.store(now_seconds(), std::memory_order_relaxed);
  // Through a copy, so that this object can stay in registers.
  if (cell_.reader_groups.load() == 0 || StorageLock(*this).outlast_readers()) [[likely]]
    return true;
  unlock_write();
  return false;
}

void StorageLock::begin_writing() const noexcept {
  const WriterWord word = cell_.word(std::memory_order_relaxed);
  if (!word.is_writing()) cell_.writer.store(word.bits | kWriting, std::memory_order_relaxed);
  // Death stops a thread between two instructions, and all its earlier stores land. So the mark
  // precedes the data if the compiler keeps it there.
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

void StorageLock::tear() const noexcept {
  cancel_mend();
  cell_.writer.fetch_or(kTorn);
}

void StorageLock::mend() const noexcept {
  if (is_marked_torn()) cell_.writer.fetch_or(kMended);
}

void StorageLock::cancel_mend() const noexcept { cell_.writer.fetch_and(~kMended); }

void StorageLock::undo_at_release() const noexcept { cell_.writer.fetch_or(kFailed); }

void StorageLock::unlock_write() const noexcept {
  const WriterWord word = cell_.word(std::memory_order_relaxed);
  if (word.is_writing()) {
    if (segment_.is_atomic()) [[unlikely]]
      return StorageLock(*this).end_transaction();
    // Death after the new version but before the release tears whole data, which errs safely.
    cell_.version.store(cell_.version.load(std::memory_order_relaxed) + 1,
                        std::memory_order_release);
  }
  release(word.released());
}

void StorageLock::release(std::uint64_t word) const noexcept {
  cell_.writer.store(word, std::memory_order_release);
  notify(cell_.signal);
}

// The new version is the commit, so one that anybody has seen is never undone.
[[gnu::noinline]] void StorageLock::end_transaction() const noexcept {
  const WriterWord word = cell_.word(std::memory_order_relaxed);
  if (word.has_failed()) return roll_back(word);
  const std::uint64_t next = cell_.version.load(std::memory_order_relaxed) + 1;
  UndoLog(segment_).prepare_commit(next);
  crash_point("a commit is prepared");
  cell_.version.store(next, std::memory_order_release);
  crash_point("a transaction is committed");
  release(word.released());
}

void StorageLock::roll_back(WriterWord word) const noexcept {
  release(UndoLog(segment_).roll_back() ? word.bits & kTorn : kTorn);
}

bool StorageLock::confirm_read(RecordIndex record) const noexcept {
  const std::uint64_t group = group_bit(record);
  while (true) {
    if ((cell_.reader_groups.load() & group) == 0) cell_.reader_groups.fetch_or(group);
    if (cell_.word().owner() != 0) return false;
    // A writer that scanned before our record was there may since have cleared the bit and left.
    // Any later one finds the record and leaves the bit alone.
    if ((cell_.reader_groups.load() & group) != 0) return true;
  }
}

// Not always, or each read would wake those who wait for a version.
void StorageLock::notify_writers() const noexcept {
  if (cell_.seat.load() != 0 || cell_.word().owner() != 0) notify(cell_.signal);
}

bool StorageLock::is_held_against(Mode mode) const noexcept {
  return cell_.word().owner() != 0 ||
         (mode == Mode::kWrite && has_readers(cell_.reader_groups.load()));
}

bool StorageLock::reap_dead(Mode mode) const noexcept {
  bool reaped = false;
  if (mode == Mode::kWrite) has_readers(cell_.reader_groups.load(), &reaped);
  return reap_dead_writer() || reaped;
}

bool StorageLock::is_torn() const noexcept {
  reap_dead_writer();
  return is_marked_torn();
}

bool StorageLock::wait(std::uint64_t newer_than, const Deadline& deadline) const noexcept {
  for (int spin = 0; spin < kLockSpins && version() <= newer_than; ++spin) cpu_relax();
  while (!is_torn() && version() <= newer_than) {
    if (deadline.should_give_up()) return false;
    const std::uint32_t armed = arm(cell_.signal);
    const WriterWord word = cell_.word();
    if (word.is_torn() || version() > newer_than) break;
    // Nobody wakes us when a writer comes and dies, so even the idle look now and then.
    futex_wait(cell_.signal, armed,
               deadline.remaining(word.owner() != 0 ? kProbeInterval : kInterruptInterval));
  }
  return true;
}

// For the pending writer. It only spins: if it slept, and was stopped there, it would block
// everyone although it holds nothing.
[[gnu::noinline]] bool StorageLock::outlast_readers() const noexcept {
  for (int spin = 0; spin < kLockSpins; ++spin, cpu_relax()) {
    const std::uint64_t groups = cell_.reader_groups.load();
    if (has_readers(groups)) continue;
    cell_.reader_groups.fetch_and(~groups);
    return true;
  }
  return false;
}

bool StorageLock::has_readers(std::uint64_t groups, bool* reaped) const noexcept {
  for (; groups != 0; groups &= groups - 1) {
    const RecordIndex first = std::countr_zero(groups) * kRecordsPerGroup;
    for (RecordIndex record = first; record < first + kRecordsPerGroup; ++record) {
      const SessionId owner = segment_.readers()[record].owner.load();
      if (owner == 0) continue;
      const std::uint64_t range = segment_.readers()[record].range.load();
      if (range != 0 && !covers(ReadRange::unpack(range), record, cell_, index_)) continue;
      if (reaped == nullptr || !reap_record(segment_, record, owner)) return true;
      *reaped = true;
    }
  }
  return false;
}

bool StorageLock::reap_dead_writer() const noexcept {
  WriterWord word = cell_.word();
  const SessionId owner = word.owner();
  if (owner == 0 || segment_.liveness().is_alive(owner)) return false;
  if (const ExternalData* const external = segment_.external();
      external != nullptr && cell_.word().is_writing()) {
    is_interrupted();  // We go on regardless, but an Interrupter learns that we sleep.
    std::this_thread::sleep_for(external->grace);
  }
  // One CAS from the word that we probed: a slower recoverer fails here rather than tearing
  // repaired data. If the owner changed phase just before it died, the next round sees that.
  while (word.owner() == owner) {
    if (word.is_writing() && segment_.is_atomic()) return take_over(word);
    if (!cell_.writer.compare_exchange_strong(word.bits, word.after_death())) continue;
    notify(cell_.signal);
    segment_.liveness().count_recovery();
    break;
  }
  return true;
}

// Ends a dead writer's transaction, unless someone else does. Returns false if we cannot.
[[gnu::noinline]] bool StorageLock::take_over(WriterWord word) const noexcept {
  SessionId self = 0;
  try {
    self = segment_.liveness().self();
  } catch (const std::exception&) {
    return false;  // Nor can this process take a lock, which will say why.
  }
  for (const SessionId dead = word.owner();
       !cell_.writer.compare_exchange_strong(word.bits, word.taken_over_by(self));) {
    if (word.owner() != dead) return true;
  }
  cell_.since.store(now_seconds(), std::memory_order_relaxed);
  segment_.liveness().count_recovery();
  if (UndoLog(segment_).is_committed(version())) {
    release(word.released());
  } else {
    roll_back(word);
  }
  return true;
}

}  // namespace tensord::shm
