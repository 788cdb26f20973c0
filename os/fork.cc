#include "os/fork.h"

#include <pthread.h>

namespace tensord {

constinit std::atomic<std::uint32_t> internal::generation_counter{1};

std::mutex& fork_mutex() noexcept {
  static constinit std::mutex mutex;
  return mutex;
}

namespace {

// Runs at load time, before any thread can hold the mutex.
[[gnu::constructor]] void register_fork_handlers() {
  pthread_atfork([] { fork_mutex().lock(); }, [] { fork_mutex().unlock(); },
                 [] {
                   internal::generation_counter.fetch_add(1, std::memory_order_relaxed);
                   fork_mutex().unlock();
                 });
}

}  // namespace
}  // namespace tensord
