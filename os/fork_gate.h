#pragma once

namespace tensord {

// Makes fork() wait while a thread is inside another library that has process-wide locks or state,
// which a child would inherit locked or half-changed. Any number of threads may hold it, each once.
// Under it, run no callback of the user's and do not take fork_mutex().
class ForkGate {
 public:
  void lock() const noexcept;
  void unlock() const noexcept;
};

inline constexpr ForkGate kForkGate;

}  // namespace tensord
