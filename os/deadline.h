#pragma once

#include <tensord/timeout.h>

#include <algorithm>
#include <chrono>

namespace tensord {

using Clock = std::chrono::steady_clock;

// One step of a spin.
inline void cpu_relax() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Asks this thread's Interrupter, if it has one.
bool is_interrupted() noexcept;

// std::uncaught_exceptions() once the Interrupter has said to stop, and 0 before. An object is
// being destroyed by an interruption if this has risen since the object was made.
int interruptions_in_flight() noexcept;

// The longest that a wait may sleep without asking.
inline constexpr std::chrono::milliseconds kInterruptInterval{100};

// The moment at which a Timeout that starts now runs out.
class Deadline {
 public:
  explicit Deadline(Timeout timeout) noexcept
      : at_(timeout.is_forever() ? Clock::time_point::max() : Clock::now() + timeout.duration()) {}

  bool is_never() const noexcept { return at_ == Clock::time_point::max(); }
  bool expired() const noexcept { return !is_never() && Clock::now() >= at_; }

  // What every wait asks before it sleeps.
  bool should_give_up() const noexcept { return expired() || is_interrupted(); }

  // Never negative, and at most `cap`.
  std::chrono::nanoseconds remaining(
      std::chrono::nanoseconds cap = std::chrono::nanoseconds::max()) const noexcept {
    if (is_never()) return cap;
    return std::clamp<std::chrono::nanoseconds>(at_ - Clock::now(), {}, cap);
  }

 private:
  Clock::time_point at_;
};

}  // namespace tensord
