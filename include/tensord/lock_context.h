// For programs whose tasks share threads, such as coroutines: a guard must then belong to its task.
#pragma once

#include <tensord/guard.h>

#include <memory>
#include <vector>

namespace tensord {
namespace shm {
struct ThreadGuards;
}  // namespace shm

// The guards that a task is inside, and whose locks it may take again. A task that another starts
// gets a copy: it is inside the same guards for as long as they last, and inside no later one.
class TENSORD_API LockContext {
 public:
  LockContext() = default;
  LockContext(const LockContext& other);
  LockContext(LockContext&& other) noexcept = default;
  LockContext& operator=(const LockContext& other) = default;
  LockContext& operator=(LockContext&& other) noexcept = default;
  ~LockContext() = default;

  bool is_inside(const Guard& guard) const noexcept;
  bool is_inside_any() const noexcept;

 private:
  friend struct shm::ThreadGuards;
  std::vector<std::shared_ptr<shm::GuardState>> guards_;
};

// While one exists, its thread runs in that context rather than in its own, and the guards that it
// takes join the context. Only one thread at a time may use a context.
class TENSORD_API LockContextScope {
 public:
  [[nodiscard]] explicit LockContextScope(LockContext& context);
  LockContextScope(const LockContextScope&) = delete;
  LockContextScope& operator=(const LockContextScope&) = delete;
  virtual ~LockContextScope();

  // Asked before the thread sleeps for a lock that it took itself, in another context. If its tasks
  // run nowhere else, as on an event loop, that wait could not end and is InvalidArgument.
  // Otherwise, as in a pool, it is bounded by set_nested_lock_timeout().
  virtual bool thread_runs_tasks() noexcept { return true; }

 private:
  friend struct shm::ThreadGuards;
  LockContext& context_;
  shm::ThreadGuards& thread_;
  LockContextScope* outer_;
};

}  // namespace tensord
