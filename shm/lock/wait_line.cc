#include "shm/lock/wait_line.h"

#include <cstdlib>

#include "os/futex.h"

namespace tensord::shm {
namespace {

constexpr std::chrono::nanoseconds kOvertakingTime = std::chrono::milliseconds(1);

// How many milliseconds without a heartbeat cost a waiter its seat. While the lock is held there is
// less hurry, and a writer on a busy machine must not lose its place to every new reader.
constexpr int kSilenceIfFree = 10;
constexpr int kSilenceIfHeld = 100;

// A seated waiter that releases have woken this often, only to be overtaken, asks for no more until
// it is urgent. Each would cost the busy holder a system call.
constexpr int kMostVainWakes = 2;

// A futex has only 32 groups to sleep in, so the line is cut into blocks. A waiter in the seated
// one's block has a group to itself. Any other shares one with its block, which is called as a
// whole.
constexpr std::uint32_t kBlock = 16;

std::uint32_t group_of_one(std::uint32_t arrival) noexcept { return 1U << (arrival % kBlock); }

std::uint32_t group_of_block(std::uint32_t arrival) noexcept {
  return 1U << (kBlock + arrival / kBlock % kBlock);
}

// The real-time clock, which is the same in every time namespace.
std::uint32_t heartbeat_now() noexcept {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<std::uint32_t>(now / std::chrono::milliseconds(1));
}

// Readers would otherwise go on arriving, and never all have left.
bool waits_for_readers(const StorageLock& lock, Mode mode) noexcept {
  return lock.is_held_against(mode) && !lock.is_held_against(Mode::kRead);
}

}  // namespace

bool WaitLine::has_waiter(const StorageLock& lock) noexcept {
  if (lock.cell().seat.load() == 0) return false;
  const std::uint32_t heartbeat = lock.cell().heartbeat.load();
  const std::int64_t silence =
      std::abs(std::int64_t{static_cast<std::int32_t>(heartbeat_now() - heartbeat)});
  return silence <= kSilenceIfFree ||
         (silence <= kSilenceIfHeld && lock.is_held_against(Mode::kWrite));
}

WaitLine::WaitLine(StorageLock lock, Mode mode) noexcept
    : lock_(lock),
      mode_(mode),
      number_((lock.cell().arrivals.fetch_add(kNumberStep) & ~(kNumberStep - 1)) | kTaken) {}

// Also one that never sat passes the call on, in case it was the one who was called.
WaitLine::~WaitLine() {
  std::atomic<std::uint32_t>& seat = lock_.cell().seat;
  std::uint32_t seen = seat.load();
  if (is_ours(seen)) seat.compare_exchange_strong(seen, 0);
  if (!is_older(seen)) call_next();
}

bool WaitLine::is_older(std::uint32_t seat) const noexcept {
  return seat != 0 && static_cast<std::int32_t>((seat & ~kUrgent) - number_) < 0;
}

bool WaitLine::advance() noexcept {
  LockCell& cell = lock_.cell();
  std::uint32_t seat = cell.seat.load();
  do {
    if (is_older(seat) && has_waiter(lock_)) {
      urgent_at_.reset();
      seen_ = seat;
      return (seat & kUrgent) == 0;
    }
    if (!urgent_at_) {
      urgent_at_.emplace(waits_for_readers(lock_, mode_) ? kNoWait : Timeout(kOvertakingTime));
      sleeps_on_seat_ = 0;
    }
    seen_ = number_ | (urgent_at_->expired() ? kUrgent : 0);
    cell.heartbeat.store(heartbeat_now(), std::memory_order_relaxed);
  } while (seat != seen_ && !cell.seat.compare_exchange_strong(seat, seen_));
  if (is_older(seat)) futex_wake_all(cell.seat);  // It was abandoned, and we may not be the next.
  return true;
}

void WaitLine::sleep(std::chrono::nanoseconds longest) noexcept {
  if (!urgent_at_) return await_call(longest);
  LockCell& cell = lock_.cell();
  const bool is_urgent = (seen_ & kUrgent) != 0;
  const std::chrono::nanoseconds left = is_urgent ? kProbeInterval : urgent_at_->remaining();
  longest = std::min(longest, left);
  if (!is_urgent && ++sleeps_on_seat_ > kMostVainWakes) {
    // It sleeps only as long as it has sat, so a lock that has fallen idle at most doubles that.
    return futex_wait(cell.seat, seen_, std::min(longest, kOvertakingTime - left));
  }
  const std::uint32_t armed = arm(cell.signal);
  if (lock_.is_held_against(mode_)) futex_wait(cell.signal, armed, longest);
}

void WaitLine::await_call(std::chrono::nanoseconds longest) const noexcept {
  const std::uint32_t ours = number_ / kNumberStep;
  const bool is_near = ours / kBlock == seen_ / kNumberStep / kBlock;
  const std::uint32_t ahead = std::max(1U, (number_ - (seen_ & ~kUrgent)) / kNumberStep);
  futex_wait_in(is_near ? group_of_one(ours) : group_of_block(ours), lock_.cell().seat, seen_,
                std::min<std::chrono::nanoseconds>(longest, ahead * kLookInterval));
}

// It skips the numbers on which nobody sleeps. Their waiters have left, or are awake and will take
// the seat by themselves.
void WaitLine::call_next() const noexcept {
  LockCell& cell = lock_.cell();
  const std::uint32_t undrawn = (cell.arrivals.load() & ~(kNumberStep - 1)) | kTaken;
  for (std::uint32_t number = number_ + kNumberStep; number != undrawn; number += kNumberStep) {
    const std::uint32_t next = number / kNumberStep;
    if (next % kBlock == 0) {
      // In a line with many gaps, those few may be of a later block with the same group.
      if (futex_wake_groups(group_of_block(next), cell.seat) < kBlock / 2)
        futex_wake_all(cell.seat);
      return;
    }
    if (futex_wake_groups(group_of_one(next), cell.seat) > 0) return;
  }
}

}  // namespace tensord::shm
