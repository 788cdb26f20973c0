#include "shm/lock/wait_line.h"

#include "os/futex.h"

namespace tensord::shm {
namespace {

constexpr std::chrono::milliseconds kPatience{1};

// How long a seated waiter may leave a free lock untaken before it is presumed dead or stopped.
constexpr std::chrono::milliseconds kSeatGrace{5};

bool has_owner(const LockCell& slot) noexcept { return slot.writer.load() >> kOwnerShift != 0; }

}  // namespace

WaitLine::WaitLine(LockCell& slot) noexcept
    : slot_(slot), ticket_((slot.tickets.fetch_add(kTicketStep) & ~(kTicketStep - 1)) | kTaken) {}

WaitLine::~WaitLine() {
  std::uint32_t seat = slot_.seat.load();
  if (is_ours(seat) && slot_.seat.compare_exchange_strong(seat, 0)) futex_wake_all(slot_.seat);
}

bool WaitLine::advance() noexcept {
  const std::uint32_t ours = ticket_ | (Clock::now() - joined_ >= kPatience ? kUrgent : 0);
  seen_ = slot_.seat.load();
  while (seen_ != ours) {
    const bool older_is_seated =
        seen_ != 0 && static_cast<std::int32_t>((seen_ & ~kUrgent) - ticket_) < 0;
    if (older_is_seated) return (seen_ & kUrgent) == 0;
    if (slot_.seat.compare_exchange_strong(seen_, ours)) seen_ = ours;
  }
  return true;
}

void WaitLine::sleep(const Deadline& deadline) noexcept {
  if (is_ours(seen_)) {
    const std::uint32_t armed = arm(slot_.signal);
    const auto longest = (seen_ & kUrgent) != 0 ? kProbeInterval : kPatience;
    if (has_owner(slot_)) futex_wait(slot_.signal, armed, deadline.remaining(longest));
    return;
  }
  const bool was_free = !has_owner(slot_);
  const Deadline grace(kSeatGrace);
  futex_wait(slot_.seat, seen_, deadline.remaining(kSeatGrace));
  if (was_free && grace.expired() && !has_owner(slot_))
    slot_.seat.compare_exchange_strong(seen_, 0);
}

}  // namespace tensord::shm
