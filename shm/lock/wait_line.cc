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

// Fewer in a millisecond may be one long turn, or a writer that happens to be back.
constexpr std::uint64_t kLeastTurnsOfHog = 3;

// A futex has only 32 groups to sleep in, so the line is cut into blocks. A waiter in the seated
// one's block is *near*, and has a group of the seat to itself. There are enough for two blocks,
// since a slow waiter may take the seat back from the next one. A *far* waiter shares a group of
// `arrivals` with its block, which is called as a whole. The kernel looks through all of a futex's
// sleepers at every call, so the seat must have few.
constexpr std::uint32_t kGroups = 32;
constexpr std::uint32_t kAllGroups = UINT32_MAX;
constexpr std::uint32_t kBlock = kGroups / 2;

std::uint32_t group_of_one(std::uint32_t arrival) noexcept { return 1U << (arrival % kGroups); }
std::uint32_t group_of_block(std::uint32_t arrival) noexcept {
  return group_of_one(arrival / kBlock);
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

std::int64_t silence_of(const LockCell& cell) noexcept {
  const std::uint32_t heartbeat = cell.heartbeat.load();
  return std::abs(std::int64_t{static_cast<std::int32_t>(heartbeat_now() - heartbeat)});
}

bool has_heartbeat(const StorageLock& lock) noexcept {
  const std::int64_t silence = silence_of(lock.cell());
  return silence <= kSilenceIfFree ||
         (silence <= kSilenceIfHeld && lock.is_held_against(Mode::kWrite));
}

}  // namespace

bool WaitLine::has_waiter(const StorageLock& lock) noexcept {
  return lock.cell().seat.load() != 0 && has_heartbeat(lock);
}

WaitLine::WaitLine(StorageLock lock, Mode mode, SessionId self) noexcept
    : lock_(lock),
      mode_(mode),
      self_(self),
      number_((lock.cell().arrivals.fetch_add(kNumberStep) & ~(kNumberStep - 1)) | kTaken) {}

// Also one that never sat passes the call on, in case it was the one who was called.
WaitLine::~WaitLine() {
  LockCell& cell = lock_.cell();
  std::uint32_t seen = cell.seat.load();
  if (is_ours(seen)) {
    if (spell_ && spell_->was_hogged) {
      cell.arrivals.fetch_or(kHogged);
    } else {
      cell.arrivals.fetch_and(~kHogged);
    }
    cell.seat.compare_exchange_strong(seen, 0);
  }
  if (!is_older(seen)) call_next();
}

bool WaitLine::is_older(std::uint32_t seat) const noexcept {
  return seat != 0 && static_cast<std::int32_t>((seat & ~kUrgent) - number_) < 0;
}

bool WaitLine::is_watched_by_older() const noexcept {
  return is_older(seen_) && silence_of(lock_.cell()) <= kSilenceIfFree;
}

bool WaitLine::advance() noexcept {
  LockCell& cell = lock_.cell();
  std::uint32_t seat = cell.seat.load();
  do {
    if (is_older(seat) && has_heartbeat(lock_)) {
      spell_.reset();
      seen_ = seat;
      return (seat & kUrgent) == 0;
    }
    if (!spell_) sit_down();
    seen_ = number_ | (spell_->urgent_at.expired() ? kUrgent : 0);
    cell.heartbeat.store(heartbeat_now(), std::memory_order_relaxed);
  } while (seat != seen_ && !cell.seat.compare_exchange_strong(seat, seen_));
  if (is_older(seat)) {  // It was abandoned, and we may not be the next.
    futex_wake_all(cell.seat);
    call_far(kAllGroups);
  }
  return true;
}

void WaitLine::sit_down() noexcept {
  const LockCell& cell = lock_.cell();
  const SessionId writer = cell.word().owner();
  spell_ = Spell{
      .urgent_at = Deadline(waits_for_readers(lock_, mode_) ? kNoWait : Timeout(kOvertakingTime)),
      .expects_hog =
          mode_ == Mode::kWrite && is_older(seen_) && (cell.arrivals.load() & kHogged) != 0,
      .only_writer = writer != self_ ? writer : 0,  // Our own threads look alike.
      .first_version = lock_.version()};
}

void WaitLine::sleep(std::chrono::nanoseconds longest) noexcept {
  if (!spell_) return await_call(longest);
  LockCell& cell = lock_.cell();
  Spell& spell = *spell_;
  const bool is_urgent = (seen_ & kUrgent) != 0;
  if (cell.word().owner() != spell.only_writer) spell.only_writer = 0;
  spell.was_hogged = is_urgent && spell.only_writer != 0 &&
                     lock_.version() - spell.first_version >= kLeastTurnsOfHog;
  const std::chrono::nanoseconds left = is_urgent ? kProbeInterval : spell.urgent_at.remaining();
  longest = std::min(longest, left);
  if (!is_urgent && (spell.expects_hog || ++spell.sleeps > kMostVainWakes)) {
    // It naps only as long as it has sat, or the one before it. So a lock that has fallen idle at
    // most doubles that.
    if (!spell.expects_hog) longest = std::min(longest, kOvertakingTime - left);
    // In our own group, lest we lose the seat and answer another's call.
    return futex_wait_in(group_of_one(number_ / kNumberStep), cell.seat, seen_, longest);
  }
  const std::uint32_t armed = arm(cell.signal);
  if (lock_.is_held_against(mode_)) futex_wait(cell.signal, armed, longest);
}

void WaitLine::await_call(std::chrono::nanoseconds longest) const noexcept {
  LockCell& cell = lock_.cell();
  const std::uint32_t ours = number_ / kNumberStep;
  const std::uint32_t ahead = std::max(1U, (number_ - (seen_ & ~kUrgent)) / kNumberStep);
  longest = std::min<std::chrono::nanoseconds>(longest, ahead * kLookInterval);
  if (ours / kBlock == seen_ / kNumberStep / kBlock)
    return futex_wait_in(group_of_one(ours), cell.seat, seen_, longest);
  // In this order, since a caller changes the seat and then `arrivals`.
  const std::uint32_t arrivals = cell.arrivals.load();
  if (cell.seat.load() == seen_)
    futex_wait_in(group_of_block(ours), cell.arrivals, arrivals, longest);
}

// It skips the numbers on which nobody sleeps. Their waiters have left, or are awake and will take
// the seat by themselves.
void WaitLine::call_next() const noexcept {
  LockCell& cell = lock_.cell();
  const std::uint32_t undrawn = (cell.arrivals.load() & ~(kNumberStep - 1)) | kTaken;
  for (std::uint32_t number = number_ + kNumberStep; number != undrawn; number += kNumberStep) {
    const std::uint32_t next = number / kNumberStep;
    if (next % kBlock == 0) {
      futex_wake_all(cell.seat);  // Those who were near before we took the seat back.
      // In a line with many gaps, those few may be of a later block with the same group.
      if (call_far(group_of_block(next)) < kBlock / 2) call_far(kAllGroups);
      return;
    }
    if (futex_wake_groups(group_of_one(next), cell.seat) > 0) return;
  }
}

// It uses up a number, so that a waiter on its way to sleep turns back.
long WaitLine::call_far(std::uint32_t groups) const noexcept {
  lock_.cell().arrivals.fetch_add(kNumberStep);
  return futex_wake_groups(groups, lock_.cell().arrivals);
}

}  // namespace tensord::shm
