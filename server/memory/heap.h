// Giving the daemon's own heap back to the system, which free() alone does only at its top.
#pragma once

#include <malloc.h>

#include <cstdlib>

#include "server/memory/alarm.h"

namespace tensord::server {

// Thread-safe.
class HeapTrimmer {
 public:
  static constexpr std::uint64_t kWorthwhileBytes = 1 << 20;

  // It asks `alarm` for calls of trim_if_due().
  explicit HeapTrimmer(Alarm& alarm) : alarm_(alarm) {
    // malloc_trim() spares the tops of the threads' arenas. Left to itself, glibc makes eight of
    // those for each core, and lets each top grow to 64 MiB.
    // NOLINTBEGIN(concurrency-mt-unsafe): the daemon has not begun to serve
    if (secure_getenv("MALLOC_ARENA_MAX") == nullptr) mallopt(M_ARENA_MAX, 4);
    mallopt(M_MMAP_THRESHOLD, 8 << 20);
    mallopt(M_TRIM_THRESHOLD, 8 << 20);
    // NOLINTEND(concurrency-mt-unsafe)
  }

  // About that much has been freed, or will be by the end of the present call.
  void note_garbage(std::uint64_t bytes) {
    const MutexLock lock(mutex_);
    garbage_bytes_ += bytes;
    if (garbage_bytes_ < kWorthwhileBytes) return;
    garbage_bytes_ = 0;
    pause_ = kFirstPause;
    due_ = std::min(due_, Clock::now() + pause_);
    alarm_.ring_by(due_);
  }

  void trim_if_due() {
    if (take_turn()) malloc_trim(0);
  }

 private:
  // It trims again at growing intervals, since a large call takes long to end.
  static constexpr Clock::duration kFirstPause = std::chrono::milliseconds(500);
  static constexpr Clock::duration kLastPause = std::chrono::seconds(16);

  bool take_turn() {
    const MutexLock lock(mutex_);
    const bool is_due = Clock::now() >= due_;
    if (is_due) {
      pause_ *= 2;
      due_ = pause_ <= kLastPause ? Clock::now() + pause_ : Clock::time_point::max();
    }
    alarm_.ring_by(due_);
    return is_due;
  }

  Alarm& alarm_;
  Mutex mutex_;
  std::uint64_t garbage_bytes_ TENSORD_GUARDED_BY(mutex_) = 0;
  Clock::duration pause_ TENSORD_GUARDED_BY(mutex_){};
  Clock::time_point due_ TENSORD_GUARDED_BY(mutex_) = Clock::time_point::max();
};

}  // namespace tensord::server
