// What per-process state needs in order to survive fork().
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace tensord {
namespace internal {
extern std::atomic<std::uint32_t> generation_counter;
}  // namespace internal

// Greater in a forked child than in its parent, and never 0. State that must not be inherited
// records the generation that made it.
inline std::uint32_t fork_generation() noexcept {
  return internal::generation_counter.load(std::memory_order_relaxed);
}

// Held across fork(), so a child never sees what it guards half-changed or locked for ever. There
// is one for the whole process: hold it briefly, and take no other lock under it.
std::mutex& fork_mutex() noexcept;

}  // namespace tensord
