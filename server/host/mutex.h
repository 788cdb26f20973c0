// A mutex whose use clang-tidy checks: a member that is TENSORD_GUARDED_BY one may be touched, and
// a function that TENSORD_REQUIRES one called, only under a MutexLock.
#pragma once

#include <mutex>

#ifdef __clang__
#define TENSORD_THREAD_SAFETY(...) __attribute__((__VA_ARGS__))
#else
#define TENSORD_THREAD_SAFETY(...)
#endif
#define TENSORD_GUARDED_BY(mutex) TENSORD_THREAD_SAFETY(guarded_by(mutex))
#define TENSORD_REQUIRES(mutex) TENSORD_THREAD_SAFETY(requires_capability(mutex))
// For a lambda that is run at once under its maker's lock, by a function that knows nothing of
// that.
#define TENSORD_UNDER_MAKERS_LOCK TENSORD_THREAD_SAFETY(no_thread_safety_analysis)

namespace tensord::server {

class TENSORD_THREAD_SAFETY(capability("mutex")) Mutex : public std::mutex {};

class TENSORD_THREAD_SAFETY(scoped_lockable) MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) TENSORD_THREAD_SAFETY(acquire_capability(mutex))
      : unique_lock(mutex) {}
  ~MutexLock() TENSORD_THREAD_SAFETY(release_capability()) = default;
};

}  // namespace tensord::server
