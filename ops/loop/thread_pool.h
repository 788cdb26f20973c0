// The threads that share large ops.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

namespace tensord::ops {

// How many threads an op may use, the caller's included. By default $TENSORD_NUM_THREADS, else the
// number of CPUs that this process may run on, up to 8: memory is the limit well before that.
int num_threads() noexcept;
void set_num_threads(int count);

// One thread's way through the numbered tasks of a parallel_for.
class Tasks {
 public:
  struct alignas(64) Range {
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  Tasks(std::span<Range> ranges, std::size_t thread) : ranges_(ranges), thread_(thread) {}

  // Below the number of threads asked for, and unlike that of any other that runs.
  std::size_t thread() const noexcept { return thread_; }

  // First the thread's own range, which is the same in every op and so stays in its cache. Then
  // whatever the others have left.
  std::optional<std::int64_t> next() noexcept;

 private:
  std::span<Range> ranges_;
  std::size_t thread_;
  std::size_t exhausted_ = 0;
};

// Runs `work`, which must not throw, on up to `threads` threads, until the tasks from 0 to `count`
// have each been taken once. Threads start on first use, and afresh in a forked child. If they are
// busy with another caller's work, or cannot be started, the caller does everything itself.
// All of them work in the caller's floating-point mode.
void parallel_for(std::int64_t count, int threads,
                  const std::function<void(Tasks&)>& work) noexcept;

}  // namespace tensord::ops
