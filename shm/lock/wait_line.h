// Fairness among those who wait for one lock.
//
// A queue in shared memory would need repair after every waiter's death. Instead each waiter draws
// a number, and the oldest puts it on the cell's *seat*. Newcomers may overtake it until it has sat
// there for a millisecond and marks the seat urgent. So a crowded lock changes hands about once a
// millisecond, not at every turn, which would leave it idle while each next holder wakes up.
//
// Only the seated waiter watches the lock. The others sleep until whoever leaves the seat *calls*
// them by number, so a hand-over wakes about two, however many there are.
//
// A release wakes the seated waiter. That costs a holder who comes straight back a system call, or
// a hand-over if the waiter gets to run first. So a waiter that keeps being overtaken *naps* until
// it is urgent. If one writer has *hogged* the lock all that time, the next writer in line expects
// the same, and naps at once.
//
// The seat is only advice: it grants nothing. Its waiter shows a heartbeat, and anyone may take a
// seat that has none. So a waiter that is dead, stopped or inside a signal handler is passed, and
// one that was only slow sits down again. A call can be lost likewise, so every sleep ends by
// itself: the sooner, the nearer to the seat.
//
// tests/shm/models/wait_line.pml is a model of this file.
#pragma once

#include <optional>

#include "shm/lock/storage_lock.h"

namespace tensord::shm {

// One waiter's place in line.
class WaitLine {
 public:
  // Calling advance() this often keeps a seat.
  static constexpr std::chrono::milliseconds kLookInterval{5};

  // Whether a newcomer may try the lock without joining the line.
  static bool is_open(const LockCell& cell) noexcept {
    return (cell.seat.load(std::memory_order_relaxed) & kUrgent) == 0;
  }

  // Whether somebody is on the seat, and still looks at the lock.
  static bool has_waiter(const StorageLock& lock) noexcept;

  WaitLine(StorageLock lock, Mode mode, SessionId self) noexcept;
  WaitLine(const WaitLine&) = delete;
  WaitLine& operator=(const WaitLine&) = delete;
  ~WaitLine();

  // Takes the seat unless an older waiter has it. Returns whether we may try the lock now.
  bool advance() noexcept;

  // Whether we are behind a waiter who has looked at the lock just now, and so sees to its holder's
  // death.
  bool is_watched_by_older() const noexcept;

  // After advance(): sleeps until that is worth calling again, and for at most `longest`.
  void sleep(std::chrono::nanoseconds longest) noexcept;

 private:
  static constexpr std::uint32_t kUrgent = 1;
  static constexpr std::uint32_t kTaken = 2;
  static constexpr std::uint32_t kNumberStep = 4;
  static constexpr std::uint32_t kHogged = 1;  // In `arrivals`, below the numbers.

  // Our time on the seat.
  struct Spell {
    Deadline urgent_at;
    bool expects_hog = false;
    SessionId only_writer = 0;  // Who has had the lock at every look, if anyone.
    std::uint64_t first_version = 0;
    int sleeps = 0;
    bool was_hogged = false;
  };

  bool is_ours(std::uint32_t seat) const noexcept { return (seat & ~kUrgent) == number_; }
  bool is_older(std::uint32_t seat) const noexcept;
  void sit_down() noexcept;
  void await_call(std::chrono::nanoseconds longest) const noexcept;
  void call_next() const noexcept;
  long call_far(std::uint32_t groups) const noexcept;

  StorageLock lock_;
  Mode mode_;
  SessionId self_;
  std::uint32_t number_;
  std::optional<Spell> spell_;  // Nothing while an older waiter has the seat.
  std::uint32_t seen_ = 0;      // The seat as advance() left it.
};

}  // namespace tensord::shm
