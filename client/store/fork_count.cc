#include "client/store/fork_count.h"

#include <pthread.h>

namespace tensord::client {
namespace {

constinit std::uint64_t forks_so_far = 0;

// Registered before the handler that takes fork_mutex(), so it runs after that one.
[[gnu::constructor(101)]] void count_forks() {
  pthread_atfork([] { ++forks_so_far; }, nullptr, nullptr);
}

}  // namespace

std::uint64_t fork_count() noexcept { return forks_so_far; }

}  // namespace tensord::client
