// The files of freed segments, kept for a moment because reusing pages is faster than getting new
// ones.
#pragma once

#include <algorithm>
#include <list>
#include <optional>

#include "os/deadline.h"
#include "server/host/mutex.h"
#include "shm/format.h"

namespace tensord::server {

// Thread-safe.
class WarmPool {
 public:
  struct File {
    shm::SegmentId id;
    std::uint64_t bytes;
    Clock::time_point expiry = Clock::now() + std::chrono::seconds(2);
  };

  void add(const File& file) {
    const MutexLock lock(mutex_);
    files_.push_back(file);
  }

  // The oldest that has room for so many bytes, and not much more.
  std::optional<File> take_fitting(std::uint64_t bytes) {
    return take(
        [&](const File& file) { return file.bytes >= bytes && file.bytes <= bytes + bytes / 8; });
  }

  std::optional<File> take_expired(Clock::time_point by) {
    return take([&](const File& file) { return file.expiry <= by; });
  }

  Clock::time_point next_expiry() {
    const MutexLock lock(mutex_);
    return files_.empty() ? Clock::time_point::max() : files_.front().expiry;
  }

  std::uint64_t bytes() {
    const MutexLock lock(mutex_);
    std::uint64_t sum = 0;
    for (const File& file : files_) sum += file.bytes;
    return sum;
  }

 private:
  template <typename Test>
  std::optional<File> take(const Test& test) {
    const MutexLock lock(mutex_);
    const auto found = std::find_if(files_.begin(), files_.end(), test);
    if (found == files_.end()) return std::nullopt;
    const File file = *found;
    files_.erase(found);
    return file;
  }

  Mutex mutex_;
  std::list<File> files_ TENSORD_GUARDED_BY(mutex_);  // The oldest first.
};

}  // namespace tensord::server
