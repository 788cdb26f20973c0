// Taking one lock or several: all or none, in one order, and re-entering those that an enclosing
// guard has.
#pragma once

#include <tensord/timeout.h>

#include <memory>
#include <span>
#include <vector>

#include "shm/lock/lockable.h"

namespace tensord::shm {

class LockWait;
class Savepoint;

// Locks held together. Write locks start out pending: see write_scope.h. In a forked child an
// inherited set is inert: it holds nothing, and releasing it unlocks nothing.
class LockSet {
 public:
  // Consecutive locks that were asked for alike. A run either has them in shared memory, and is
  // then a *hold*, or has entered the hold of an enclosing guard. A hold lasts until its own set
  // and all that have entered it have left.
  struct Run {
    Run(const Lockable& target, Mode mode, bool allow_torn) noexcept
        : first(target.key()),
          mode(mode),
          allow_torn(allow_torn),
          segment(target.segment.get()),
          target(&target) {}

    Run& hold() noexcept { return entered != nullptr ? *entered : *this; }
    LockKey end() const noexcept { return {first.first, first.second + count}; }
    StorageLock lock(std::uint32_t i) const noexcept { return {*segment, first.second + i}; }

    // These do not change while the set is held, so any thread may read them.
    LockKey first;
    std::uint32_t count = 1;
    Mode mode;
    bool allow_torn;
    bool checks_torn = true;
    const Segment* segment;
    const Lockable* target;              // Of the first lock.
    Run* entered = nullptr;              // Null for a hold.
    std::shared_ptr<GuardState> lender;  // Whose memory `entered` is in.
    // In a transaction: this nested guard's, or else that of the guard which it has entered.
    std::shared_ptr<Savepoint> savepoint;

    // For a hold. Both are atomic once other threads can find it.
    std::uint32_t users = 0;
    std::uint32_t is_in_op = 0;

    RecordIndex record = 0;
    std::shared_ptr<ScatteredRecord> scattered;
    // After keep_mapped(), one of these keeps `target` alive.
    std::shared_ptr<const Lockable> kept;
    Hazard* hazard = nullptr;
  };

  // For a guard's run: keeps the ops of other threads off its hold, as an op's own set does.
  class Turn {
   public:
    explicit Turn(const Run& run) noexcept;
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Run* hold_;  // Null if the run is the hold itself, which nobody can have entered yet.
  };

  LockSet() = default;

  // For one op, whose caller keeps the targets alive. Other threads may be inside the same guard,
  // so it also waits until their ops on these storages have ended.
  LockSet(std::span<LockRequest> requests, Timeout timeout);

  LockSet(const LockSet&) = delete;
  LockSet& operator=(const LockSet&) = delete;
  ~LockSet();

  // Puts requests in the order for try_take(). They may name a storage more than once.
  static void sort(std::span<LockRequest> requests);

  // For an empty set. Sorts `requests`. Throws Timeout, Torn or Conflict, and then holds nothing.
  void take(std::span<LockRequest> requests, Timeout timeout);

  // One attempt, which never sleeps. Returns null, or the request whose lock could not be had.
  const LockRequest* try_take(std::span<const LockRequest> sorted, LockWait* wait);

  // A shortcut for the usual case, in which the set had one hold of its own last time, and the
  // caller is inside no guard. If the lock is free and whole it takes it, and calls keep_mapped().
  // `lock` is the target's.
  bool try_take_again(const Lockable& target, StorageLock lock, Mode mode, Hazard& hazard);

  // Lets the set outlive the caller's references to its targets. The hazard, if there is one, must
  // be clear and outlive the set's holds.
  void keep_mapped(Hazard* hazard);

  // `is_shared` says that another set may have entered this one's holds, or be about to.
  void release(bool is_shared = false) noexcept;

  // Whether someone waits for one of its own holds.
  bool is_awaited() const noexcept;

  bool is_inherited() const noexcept { return generation_ != fork_generation(); }

  // In order. After a release they still say what was held, but their pointers dangle.
  std::span<Run> runs() noexcept { return runs_; }
  Run* find(LockKey key) noexcept;

 private:
  void plan(std::span<const LockRequest> sorted, bool shares_reads);
  void scatter_reads();
  void set_in_op(bool value) noexcept;
  void release_runs(bool is_shared) noexcept;

  std::vector<Run> runs_;
  std::size_t taken_ = 0;  // The holds among this many runs have their locks.
  std::uint32_t generation_ = 0;
  bool is_held_ = false;
  bool is_one_lock_ = false;  // Its last attempt took one lock, and entered none.
  bool is_for_op_ = false;
  bool has_turns_ = false;  // See Run::is_in_op.
};

// What messages call the guard's hold on that lock.
std::string label_in(GuardState& guard, LockKey key);

// Waits for a version above `newer_than`, and returns it. Throws Torn, Conflict or Timeout.
std::uint64_t wait_for_version(const Lockable& target, std::uint64_t newer_than, Timeout timeout);

}  // namespace tensord::shm
