// Fairness among those who wait for one lock.
//
// A queue in shared memory would need repair after every waiter's death. Instead each waiter draws
// a number, and the oldest puts it on the cell's *seat*. Newcomers may overtake it, which keeps a
// busy lock fast, until it has waited for a millisecond and marks the seat urgent.
//
// The seat is only advice: it grants nothing. Its waiter shows a heartbeat, and anyone may take a
// seat that has none. So a waiter that is dead, stopped or inside a signal handler is passed, and
// one that was only slow sits down again.
#pragma once

#include "shm/lock/storage_lock.h"

namespace tensord::shm {

// One waiter's place in line.
class WaitLine {
 public:
  // Whether a newcomer may try the lock without joining the line.
  static bool is_open(const LockCell& cell) noexcept {
    return (cell.seat.load(std::memory_order_relaxed) & kUrgent) == 0;
  }

  // Whether somebody is on the seat, and still looks at the lock.
  static bool has_waiter(const StorageLock& lock) noexcept;

  WaitLine(StorageLock lock, Mode mode) noexcept;
  WaitLine(const WaitLine&) = delete;
  WaitLine& operator=(const WaitLine&) = delete;
  ~WaitLine();

  // Takes the seat unless an older waiter has it. Returns whether we may try the lock now. Call it
  // every few milliseconds.
  bool advance() noexcept;

  // Sleeps until the holders leave (if seated) or the seat changes hands (if not), or briefly.
  void sleep(const Deadline& deadline) noexcept;

 private:
  static constexpr std::uint32_t kUrgent = 1;
  static constexpr std::uint32_t kTaken = 2;
  static constexpr std::uint32_t kNumberStep = 4;

  bool is_ours(std::uint32_t seat) const noexcept { return (seat & ~kUrgent) == number_; }

  StorageLock lock_;
  Mode mode_;
  std::uint32_t number_;
  Deadline urgent_at_;
  std::uint32_t seen_ = 0;  // The seat as advance() left it.
};

}  // namespace tensord::shm
