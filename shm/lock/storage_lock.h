// The lock protocol on one slot: what happens in shared memory. Threads, re-entry and several
// locks at once are lock_set.h's business.
//
// A process may die between any two instructions here. Whatever it holds names its session, and is
// freed by one CAS from the value that a survivor probed, so recovery has no steps to die between.
#pragma once

#include <tensord/timeout.h>

#include <optional>
#include <vector>

#include "os/deadline.h"
#include "shm/segment.h"

namespace tensord::shm {

// A Timeout that starts when it is first needed, so that an uncontended lock reads no clock.
class LazyDeadline {
 public:
  explicit LazyDeadline(Timeout timeout) noexcept : timeout_(timeout) {}

  const Deadline& get() noexcept { return deadline_ ? *deadline_ : deadline_.emplace(timeout_); }

 private:
  Timeout timeout_;
  std::optional<Deadline> deadline_;
};

struct Holder {
  SessionId session = 0;
  bool is_writer = false;
  std::chrono::seconds held_for{};
};

// The age of a lock, from the `since` of its record or slot.
std::chrono::seconds seconds_since(std::uint32_t since) noexcept;

// A free record of the segment, now ours, for lock_read() on the slot `first`. Throws if the table
// is full.
ReaderRecord& claim_reader_record(const Segment& segment, SessionId self, std::uint32_t first);

// Gives up the record and every slot that it covers.
void release_reader_record(const Segment& segment, ReaderRecord& record) noexcept;

// For the slot's writer.
void mark_torn(LockCell& slot) noexcept;
void clear_torn(LockCell& slot) noexcept;

// A reference to one slot of a segment that outlives it.
class StorageLock {
 public:
  StorageLock(const Segment& segment, std::uint32_t index) noexcept
      : segment_(segment), slot_(segment.cell(index)), index_(index) {}

  // Becomes the pending writer, with no reader left. False, holding nothing, on timeout.
  bool lock_write(SessionId self, LazyDeadline& deadline) noexcept;

  // For the writer. From here on, its death tears the storage and its release is a new version.
  void begin_writing() noexcept;

  // For the writer.
  void unlock_write() noexcept;

  // Extends our record, which was claimed for this slot or ends just before it. False on timeout.
  bool lock_read(ReaderRecord& record, LazyDeadline& deadline) noexcept;

  // The flag alone, which is the whole truth for someone who holds the lock.
  bool is_marked_torn() const noexcept { return (slot_.writer.load() & kTorn) != 0; }

  // Also notices a writer that has died since anyone last looked.
  bool is_torn() noexcept;

  std::uint64_t version() const noexcept { return slot_.version.load(); }

  // Waits until the version exceeds `newer_than` or the storage is torn. False on timeout.
  bool wait(std::uint64_t newer_than, const Deadline& deadline) noexcept;

  // The living holders, for people: it may be out of date on return.
  std::vector<Holder> holders() const;

 private:
  bool try_own_word(SessionId self) noexcept;
  bool try_read(ReaderRecord& record, ReadRange before) noexcept;
  bool confirm_read(const ReaderRecord& record) noexcept;
  void retract_read(ReaderRecord& record, ReadRange before) noexcept;
  template <typename Attempt>
  bool contend(const Deadline& deadline, const Attempt& attempt) noexcept;
  bool drain_readers(const Deadline& deadline) noexcept;
  bool has_readers(bool reap_dead) noexcept;
  void reap_dead_writer() noexcept;

  const Segment& segment_;
  LockCell& slot_;
  std::uint32_t index_;
};

}  // namespace tensord::shm
