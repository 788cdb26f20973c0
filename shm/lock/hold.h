// What a thread holds, so that it can re-enter its locks and so that their memory stays mapped.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "shm/segment.h"

namespace tensord::shm {

enum class Mode { kRead, kWrite };

// The place of a lock in the one order in which several are taken.
using LockKey = std::pair<SegmentId, std::uint32_t>;

// A storage's lock, and what messages call the storage. It lives until its last shared_ptr and its
// last Hold have both gone.
class Lockable {
 public:
  // The name is empty if the storage has none.
  static std::shared_ptr<const Lockable> make(std::shared_ptr<const Segment> segment,
                                              std::uint32_t slot, std::string name);

  LockKey key() const noexcept { return {segment->id(), index}; }
  std::string label() const;

  const std::shared_ptr<const Segment> segment;
  const std::uint32_t index;
  const std::string name;

 private:
  friend class Hold;
  Lockable(std::shared_ptr<const Segment> segment, std::uint32_t slot, std::string name)
      : segment(std::move(segment)), index(slot), name(std::move(name)) {}

  mutable std::atomic<bool> was_held_{false};
  mutable const Lockable* next_retired_ = nullptr;
};

// One thread's lock on a run of consecutive slots, shared by the guards that entered it. The last
// guard to leave unlocks. It may do so on another thread, and after the first has exited. In a
// forked child an inherited hold is inert: it is not found, and leaving it unlocks nothing.
//
// Counting references to the Lockable would double the cost of a lock. So a hold is a hazard
// pointer instead: a Lockable whose last owner goes is deleted once no hold points to it.
class alignas(64) Hold {
 public:
  // This thread's hold on the slot, entered once more, or null. In that case `later` becomes a
  // lock that this thread holds and that comes later in the order, if there is one.
  static Hold* reenter(LockKey key, std::optional<LockKey>& later) noexcept;

  // A new hold of this thread with one guard, which starts at `first` and covers nothing yet.
  static Hold* begin(const Lockable& first, Mode mode);

  void leave() noexcept;

  // Records that the slot after the last has been locked.
  void extend() noexcept { ++count_; }

  const Lockable& target() const noexcept { return *target_.load(std::memory_order_relaxed); }
  Mode mode() const noexcept { return mode_; }
  bool is_inherited() const noexcept { return generation_ != fork_generation(); }
  LockKey first() const noexcept { return {segment_id_, first_}; }
  LockKey end() const noexcept { return {segment_id_, first_ + count_}; }
  SessionId session() const noexcept { return session_; }
  ReaderRecord& record() const noexcept { return *record_; }  // For Mode::kRead.

 private:
  friend class Lockable;
  struct ThreadList;

  static ThreadList& thread_list() noexcept;
  static Hold* adopt_or_create(ThreadList& list);
  static void retire(const Lockable* target) noexcept;
  static void delete_unheld() noexcept;
  void unlock() noexcept;

  // Under fork_mutex(). Holds are reused and never freed.
  static inline constinit Hold* all_ = nullptr;
  static inline constinit const Lockable* retired_ = nullptr;
  Hold* next_of_all_ = nullptr;

  std::atomic<const ThreadList*> list_{nullptr};  // Null once its thread has exited.
  std::atomic<const Lockable*> target_{nullptr};  // The first slot. Null while the hold is spare.
  std::atomic<const Lockable*> retired_target_{nullptr};  // Set if leaving may delete the target.
  std::atomic<std::uint32_t> guards_{0};

  // Only the hold's thread writes these, and only while it is spare or has one guard.
  Hold* next_ = nullptr;
  const Segment* segment_ = nullptr;
  SegmentId segment_id_ = 0;  // Can be read while another thread leaves, unlike the segment.
  std::uint32_t first_ = 0;
  std::uint32_t count_ = 0;
  Mode mode_ = Mode::kRead;
  std::uint32_t generation_ = 0;
  SessionId session_ = 0;
  ReaderRecord* record_ = nullptr;
};

}  // namespace tensord::shm
