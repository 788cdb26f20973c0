#include "os/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace tensord {

void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected,
                std::chrono::nanoseconds longest) noexcept {
  const timespec timeout{longest.count() / 1'000'000'000, longest.count() % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &timeout, nullptr, 0);
}

void futex_wake_all(std::atomic<std::uint32_t>& word) noexcept {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void futex_wait_in(std::uint32_t groups, std::atomic<std::uint32_t>& word, std::uint32_t expected,
                   std::chrono::nanoseconds longest) noexcept {
  // This call takes a moment of CLOCK_MONOTONIC, which is what Clock reads.
  const std::chrono::nanoseconds end = Clock::now().time_since_epoch() + longest;
  const timespec timeout{end.count() / 1'000'000'000, end.count() % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, expected, &timeout, nullptr, groups);
}

long futex_wake_groups(std::uint32_t groups, std::atomic<std::uint32_t>& word) noexcept {
  return syscall(SYS_futex, &word, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, groups);
}

}  // namespace tensord
