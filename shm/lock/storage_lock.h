// The lock protocol on one cell: what happens in shared memory. Nothing here waits for a lock.
// Several locks at once are lock_set.h's business, and waiting is lock_wait.h's.
//
// A process may die between any two instructions here. Whatever it holds names its session, and is
// freed by one CAS from the value that a survivor probed, so recovery has no steps to die between.
// In an atomic segment, that CAS makes the survivor the writer, who then rolls back and releases.
//
// tests/shm/models/lock.pml is a model of this file and reader_record.h.
#pragma once

#include "os/deadline.h"
#include "shm/lock/reader_record.h"

namespace tensord::shm {

enum class Mode : std::uint8_t { kRead, kWrite };

// How often a waiter checks that the holder lives, which bounds the time to recover a lock.
inline constexpr std::chrono::milliseconds kProbeInterval{2};

// A few microseconds: longer than most critical sections, shorter than a sleep and a wake.
inline constexpr int kLockSpins = 100;

// A reference to one lock of a segment that outlives it.
class StorageLock {
 public:
  StorageLock(const Segment& segment, std::uint32_t index) noexcept
      : segment_(segment), cell_(segment.cell(index)), index_(index) {}

  LockCell& cell() const noexcept { return cell_; }
  std::uint64_t version() const noexcept { return cell_.version.load(); }

  // --- For writers.

  // Becomes the pending writer, with no reader left. If it returns false it holds nothing.
  bool try_write(SessionId self) const noexcept;

  // From here on, the writer's death tears the storage, or in an atomic segment undoes the write,
  // and its release is a new version.
  void begin_writing() const noexcept;

  // The last of these three counts. A tear shows at once, and a mend at the release.
  void tear() const noexcept;
  void mend() const noexcept;
  void cancel_mend() const noexcept;

  // In an atomic segment. The release then makes no version.
  void undo_at_release() const noexcept;

  void unlock_write() const noexcept;

  // --- For readers, while their record covers this lock and when it has ceased to.

  // Whether no writer was there first.
  bool confirm_read(RecordIndex record) const noexcept;
  void notify_writers() const noexcept;

  // --- For anyone.

  // Whether a holder, alive or not, keeps out a request for that mode just now.
  bool is_held_against(Mode mode) const noexcept;

  // Frees the dead among those holders. Returns whether there were any.
  bool reap_dead(Mode mode) const noexcept;

  // The flag alone, which is the whole truth for someone who holds the lock.
  bool is_marked_torn() const noexcept { return cell_.word().is_torn(); }

  // Also notices a writer that has died since anyone last looked.
  bool is_torn() const noexcept;

  // Waits until the version exceeds `newer_than` or the storage is torn. False on timeout.
  bool wait(std::uint64_t newer_than, const Deadline& deadline) const noexcept;

 private:
  bool outlast_readers() const noexcept;
  // With `reaped`, it frees the dead among them, and sets that if there were any.
  bool has_readers(std::uint64_t groups, bool* reaped = nullptr) const noexcept;
  bool reap_dead_writer() const noexcept;
  void end_transaction() const noexcept;
  bool take_over(WriterWord word) const noexcept;
  void roll_back(WriterWord word) const noexcept;
  void release(std::uint64_t word) const noexcept;

  const Segment& segment_;
  LockCell& cell_;
  std::uint32_t index_;
};

}  // namespace tensord::shm
