// Sleeping on a word of shared memory.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "os/deadline.h"

namespace tensord {

// Sleeps if `word` is `expected`, for at most `longest`. May return early for no reason.
void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected,
                std::chrono::nanoseconds longest) noexcept;

void futex_wake_all(std::atomic<std::uint32_t>& word) noexcept;

// The same sleep, in some of 32 groups, which are the bits of a mask. futex_wake_all() ends it too.
void futex_wait_in(std::uint32_t groups, std::atomic<std::uint32_t>& word, std::uint32_t expected,
                   std::chrono::nanoseconds longest) noexcept;

// Wakes all who sleep in any of the groups, and returns how many they were.
long futex_wake_groups(std::uint32_t groups, std::atomic<std::uint32_t>& word) noexcept;

// A signal is a futex that is odd while someone may be asleep on it, so that notifying costs no
// system call otherwise. To wait: arm(), check the condition again, then futex_wait() on what
// arm() returned.
//
// A wake can be lost, so every sleep must be short. The notifier may die first; and it has no fence
// between its change and its look at the signal, which would add a third to the cost of a lock.
// Instead arm() pauses for about as long as a store takes to become visible.
inline std::uint32_t arm(std::atomic<std::uint32_t>& signal) noexcept {
  const std::uint32_t armed = signal.fetch_or(1) | 1;
  for (int i = 0; i < 16; ++i) cpu_relax();
  return armed;
}

// Call after changing the condition.
inline void notify(std::atomic<std::uint32_t>& signal) noexcept {
  if ((signal.load() & 1) != 0) [[unlikely]] {
    signal.fetch_add(1);
    futex_wake_all(signal);
  }
}

}  // namespace tensord
