// A clean stop, as the calls see it. First no more Lock streams are granted, and everything else
// goes on, so that the holders can finish and unlock. Then no call is admitted, those that wait are
// interrupted, and those that are changing something finish.
#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "server/names/waiters.h"

namespace tensord::server {

// Thread-safe.
class StopGate {
 public:
  // The stop waits for whoever holds one.
  using Pass = std::shared_lock<std::shared_timed_mutex>;

  bool is_stopping() const noexcept { return locks_.is_closed; }
  bool is_draining() const noexcept { return calls_.is_closed; }

  // Both throw Interrupted if it is too late.
  Pass admit_lock() { return locks_.admit(); }
  Pass admit_call() { return calls_.admit(); }

  // The first step. Returns whether all the locks had gone in time.
  bool close_to_locks(std::chrono::nanoseconds longest) {
    locks_.is_closed = true;
    return std::unique_lock(locks_.inside, longest).owns_lock();
  }

  // The second. `interrupt` wakes the calls that do not poll is_draining().
  void close_to_calls(const std::function<void()>& interrupt) {
    calls_.is_closed = true;
    interrupt();
    const std::lock_guard nobody(calls_.inside);
  }

 private:
  struct Door {
    Pass admit() {
      if (is_closed) throw Interrupted();  // Or a stream of latecomers could keep the stop out.
      Pass pass(inside);
      if (is_closed) throw Interrupted();
      return pass;
    }

    std::atomic<bool> is_closed{false};
    std::shared_timed_mutex inside;
  };

  Door locks_;
  Door calls_;
};

}  // namespace tensord::server
