#include "client/channel/readiness.h"

#include <sys/eventfd.h>

#include "core/fail.h"
#include "os/thread.h"

namespace tensord::internal {

Readiness::~Readiness() {
  if (generation_ != fork_generation()) return;
  {
    const std::lock_guard lock(fork_mutex());
    state_.store(kEnding);
  }
  futex_wake_all(state_);
  ring_.wake(side_);
  pthread_join(thread_, nullptr);
}

int Readiness::descriptor() {
  ring_.liveness().self();  // Beginning a session takes the mutex.
  {
    const std::lock_guard lock(fork_mutex());
    if (generation_ == fork_generation()) return event_.get();
    event_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!event_) fail_os("cannot make a descriptor to wait on");
    state_.store(kLowered);
    const std::optional<pthread_t> thread = start_joinable_thread(watch, this);
    if (!thread) fail(ErrorCode::kOutOfMemory, "cannot start a thread to wait in; raise ulimit -u");
    thread_ = *thread;
    generation_ = fork_generation();
  }
  update();
  return event_.get();
}

void Readiness::update() noexcept {
  const std::lock_guard lock(fork_mutex());
  if (generation_ != fork_generation() || state_.load() == kEnding) return;
  // Raised before the look: whoever takes the last message after it then comes here too.
  const bool was_raised = state_.exchange(kRaised) == kRaised;
  if (is_ready_()) {
    if (!was_raised) eventfd_write(event_.get(), 1);
    return;
  }
  state_.store(kLowered);
  if (eventfd_t count = 0; was_raised) eventfd_read(event_.get(), &count);
  futex_wake_all(state_);
}

void* Readiness::watch(void* readiness) {
  pthread_setname_np(pthread_self(), "tensord-ready");
  Readiness& self = *static_cast<Readiness*>(readiness);
  for (self.update(); self.state_.load() != kEnding; self.update()) {
    // Not for ever, since another process may take what we have reported.
    if (self.state_.load() == kRaised) futex_wait(self.state_, kRaised, kInterruptInterval);
    self.ring_.sleep_until(self.side_,
                           [&] { return self.state_.load() != kLowered || self.is_ready_(); });
  }
  return nullptr;
}

}  // namespace tensord::internal
