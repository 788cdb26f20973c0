// Waiting for locks, and explaining a wait that fails.
//
// A waiter holds nothing: each attempt takes all its locks or gives back what it took. So it can be
// stopped, run a signal handler or be cancelled without holding anyone up, and cannot deadlock with
// a guard that takes the same locks in another order.
//
// What it has instead is a place in the WaitLine of each lock that has turned it away, so that a
// large set is not starved by single locks. It gives those up when one lock keeps it for long, in
// case that lock's holder needs them. "Long" doubles each time, so that slow holders end too.
#pragma once

#include <map>
#include <optional>

#include "shm/lock/lock_set.h"
#include "shm/lock/wait_line.h"

namespace tensord::shm {

// How long code waits for a lock that comes before one that it holds. Two that nest locks in
// opposite orders would otherwise wait for ever.
void set_nested_lock_timeout(Timeout timeout) noexcept;

class LockWait {
 public:
  // Sleeps until `locks` has been taken, after an attempt that `blocker` has ended.
  static void block(LockSet& locks, std::span<const LockRequest> sorted, const LockRequest& blocker,
                    Timeout timeout);

  // For a caller that must not sleep. The requests must outlive it.
  LockWait(std::span<const LockRequest> sorted, Timeout timeout) noexcept
      : requests_(sorted), timeout_(timeout), deadline_(timeout) {}

  // Returns whether `locks` has been taken. Call it about every millisecond. Throws Timeout or
  // Torn.
  bool poll(LockSet& locks);

  // For LockSet: whether we may try a lock that is closed to newcomers.
  bool may_pass(LockKey key, const StorageLock& lock) noexcept;
  bool is_blocking() const noexcept { return is_blocking_; }

 private:
  WaitLine& place() { return places_.at(blocker_->target->key()); }
  void wait_for(const LockRequest& blocker);
  void look_for_deadlock();
  void reap_dead() const noexcept;
  bool keep_places() noexcept;
  [[noreturn]] void fail_timeout() const;

  std::span<const LockRequest> requests_;
  Timeout timeout_;
  Deadline deadline_;
  bool is_blocking_ = false;
  bool is_last_attempt_ = false;

  const LockRequest* blocker_ = nullptr;
  std::map<LockKey, WaitLine> places_;
  Deadline next_probe_{kNoWait};
  Deadline give_way_at_{kForever};
  std::chrono::nanoseconds give_way_after_ = kProbeInterval;

  // If the wait for the blocker may be a deadlock: when to give up, and what to say then.
  Deadline suspect_at_{kForever};
  std::string suspicion_;
  std::string_view remedy_;
};

}  // namespace tensord::shm
