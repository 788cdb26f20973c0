#include "shm/lock/wait_line.h"

#include <cstdlib>

#include "os/futex.h"

namespace tensord::shm {
namespace {

constexpr std::chrono::milliseconds kOvertakingTime{1};
constexpr std::chrono::milliseconds kLongestSleep{5};

// How many milliseconds without a heartbeat cost a waiter its seat. While the lock is held there is
// less hurry, and a writer on a busy machine must not lose its place to every new reader.
constexpr int kSilenceIfFree = 10;
constexpr int kSilenceIfHeld = 100;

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
      number_((lock.cell().arrivals.fetch_add(kNumberStep) & ~(kNumberStep - 1)) | kTaken),
      urgent_at_(waits_for_readers(lock, mode) ? kNoWait : Timeout(kOvertakingTime)) {}

WaitLine::~WaitLine() {
  std::atomic<std::uint32_t>& seat = lock_.cell().seat;
  std::uint32_t seen = seat.load();
  if (is_ours(seen) && seat.compare_exchange_strong(seen, 0)) futex_wake_all(seat);
}

bool WaitLine::advance() noexcept {
  LockCell& cell = lock_.cell();
  const std::uint32_t ours = number_ | (urgent_at_.expired() ? kUrgent : 0);
  seen_ = cell.seat.load();
  while (true) {
    const bool is_older = seen_ != 0 && static_cast<std::int32_t>((seen_ & ~kUrgent) - number_) < 0;
    if (is_older && has_waiter(lock_)) return (seen_ & kUrgent) == 0;
    cell.heartbeat.store(heartbeat_now(), std::memory_order_relaxed);
    if (seen_ == ours || cell.seat.compare_exchange_strong(seen_, ours)) break;
  }
  seen_ = ours;
  return true;
}

void WaitLine::sleep(const Deadline& deadline) noexcept {
  LockCell& cell = lock_.cell();
  if (!is_ours(seen_)) return futex_wait(cell.seat, seen_, deadline.remaining(kLongestSleep));
  const std::uint32_t armed = arm(cell.signal);
  const auto longest = (seen_ & kUrgent) != 0 ? kProbeInterval : kOvertakingTime;
  if (lock_.is_held_against(mode_)) futex_wait(cell.signal, armed, deadline.remaining(longest));
}

}  // namespace tensord::shm
