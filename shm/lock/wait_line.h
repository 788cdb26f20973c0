// Fairness among those who wait for one lock.
//
// A queue in shared memory would need repair after every waiter's death. Instead each waiter draws
// a ticket, and the oldest puts it on the slot's *seat*. Newcomers may overtake it, which keeps a
// busy lock fast, until it runs out of patience and marks the seat urgent. The seat is only advice:
// it grants nothing, so anyone may clear one whose holder seems gone, and a waiter who was wrongly
// unseated simply sits down again.
#pragma once

#include "os/deadline.h"
#include "shm/format.h"

namespace tensord::shm {

// One waiter's place in line.
class WaitLine {
 public:
  // Whether a newcomer may try the lock without joining the line.
  static bool is_open(const LockCell& slot) noexcept {
    return (slot.seat.load(std::memory_order_relaxed) & kUrgent) == 0;
  }

  explicit WaitLine(LockCell& slot) noexcept;
  WaitLine(const WaitLine&) = delete;
  WaitLine& operator=(const WaitLine&) = delete;
  ~WaitLine();

  // Takes the seat unless an older waiter has it. Returns whether we may try the lock now.
  bool advance() noexcept;

  // Sleeps until the writer leaves (if seated) or the seat changes hands (if not), or briefly.
  void sleep(const Deadline& deadline) noexcept;

 private:
  static constexpr std::uint32_t kUrgent = 1;
  static constexpr std::uint32_t kTaken = 2;
  static constexpr std::uint32_t kTicketStep = 4;

  bool is_ours(std::uint32_t seat) const noexcept { return (seat & ~kUrgent) == ticket_; }

  LockCell& slot_;
  std::uint32_t ticket_;
  Clock::time_point joined_ = Clock::now();
  std::uint32_t seen_ = 0;  // The seat as advance() left it.
};

// How often a waiter checks that the holder lives, which bounds the time to recover a lock.
inline constexpr std::chrono::milliseconds kProbeInterval{2};

}  // namespace tensord::shm
