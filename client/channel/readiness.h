// A descriptor that is readable while a wait on a channel would end at once, for event loops.
//
// Other processes can only wake a futex, so a thread sleeps on that and *raises* an eventfd. It
// takes nothing from the channel, so a waiter that gives up loses nothing. Whoever then tries the
// channel calls refresh(), which lowers the eventfd once there is nothing left.
#pragma once

#include <pthread.h>

#include <functional>

#include "os/file.h"
#include "shm/channel/ring.h"

namespace tensord::internal {

// Thread-safe. It costs nothing until descriptor() is called.
class Readiness {
 public:
  // `is_ready` is called under fork_mutex(), and the ring must outlive this.
  Readiness(shm::Ring& ring, shm::Ring::Side side, std::function<bool()> is_ready)
      : ring_(ring), side_(side), is_ready_(std::move(is_ready)) {}
  Readiness(const Readiness&) = delete;
  Readiness& operator=(const Readiness&) = delete;
  ~Readiness();

  // A forked child gets one of its own.
  int descriptor();

  void refresh() noexcept {
    if (state_.load() == kRaised) [[unlikely]]
      update();
  }

 private:
  enum State : std::uint32_t { kLowered, kRaised, kEnding };

  static void* watch(void* readiness);
  void update() noexcept;

  shm::Ring& ring_;
  shm::Ring::Side side_;
  std::function<bool()> is_ready_;
  std::atomic<std::uint32_t> state_{kLowered};  // A futex, which changes under fork_mutex().

  // Under fork_mutex().
  std::uint32_t generation_ = 0;  // Of the process that has the two below, or 0.
  Fd event_;
  pthread_t thread_{};
};

}  // namespace tensord::internal
