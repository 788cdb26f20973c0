#pragma once

#include <tensord/export.h>
#include <tensord/timeout.h>

#include <array>
#include <cstddef>

namespace tensord {
namespace internal {
struct Access;
}  // namespace internal

struct ReadOptions {
  Timeout timeout = kForever;
  bool allow_torn = false;  // Lock a torn tensor in order to inspect it.
};

struct WriteOptions {
  Timeout timeout = kForever;
  // Lock a torn tensor too. It stops being torn when the guard is released, unless an exception is
  // what releases it.
  bool repair = false;
};

// Holds one lock or several until it is destroyed or released. Releasing a write lock makes a new
// version. On a GPU, a release first waits for the work that was issued there: see StreamScope.
//
// The locks belong to the thread that took them, which may take them again: ops work under a guard,
// but on another thread they would wait for it. The guard keeps its tensors' memory alive, and may
// be destroyed on any thread. In a forked child it holds nothing.
class TENSORD_API Guard {
 public:
  Guard() noexcept;  // Holds nothing.
  Guard(Guard&& other) noexcept;
  Guard& operator=(Guard&& other) noexcept;
  ~Guard();

  void release() noexcept;

  // Releases as an exception would: a tensor that was locked for repair stays torn.
  void abandon() noexcept;

 private:
  friend struct internal::Access;
  struct State;
  State& state() noexcept;

  alignas(void*) std::array<std::byte, 96> state_;  // In place, so that locking does not allocate.
};

}  // namespace tensord
