// Taking one lock or several, as a thread: ordered, re-entrant, and with errors that explain.
#pragma once

#include <tensord/timeout.h>

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "shm/lock/hold.h"
#include "shm/lock/storage_lock.h"

namespace tensord::shm {

struct LockRequest {
  const Lockable* target = nullptr;
  Mode mode = Mode::kRead;
  bool allow_torn = false;
};

// How long a thread waits for a lock that comes before one that it holds. Two threads that nest
// locks in opposite orders would otherwise wait for ever.
void set_nested_lock_timeout(Timeout timeout) noexcept;

// Locks held together. Write locks start out pending: see begin_writing().
class LockSet {
 public:
  LockSet() = default;

  // Takes all the locks or none. Sorts `requests`, which may name a storage more than once.
  LockSet(std::span<LockRequest> requests, Timeout timeout) : LockSet() { take(requests, timeout); }

  LockSet(LockSet&& other) noexcept
      : count_(std::exchange(other.count_, 0)), few_(other.few_), rest_(std::move(other.rest_)) {}
  LockSet& operator=(LockSet other) noexcept {
    std::swap(count_, other.count_);
    std::swap(few_, other.few_);
    std::swap(rest_, other.rest_);
    return *this;
  }
  ~LockSet() {
    if (count_ > 0) release();
  }

  // The same for an empty set. If it throws, the set holds what it had taken until it is released.
  void take(std::span<LockRequest> requests, Timeout timeout);

  void release() noexcept;

  // False once released, and in a forked child.
  bool is_held() const noexcept { return count_ > 0 && !few_[0]->is_inherited(); }

 private:
  void add(Hold* hold);

  std::size_t count_ = 0;
  std::array<Hold*, 3> few_{};  // Apart, so that an op allocates nothing.
  std::vector<Hold*> rest_;
};

// Call with the write lock held, before the first byte changes. Until then, the holder's death
// does not tear the storage and its release is not a new version.
void begin_writing(const Lockable& target) noexcept;

// Runs a change, with the write lock held. `body` gets a function to call before it changes the
// first byte, so one that fails earlier makes no new version, and one that fails later tears.
template <typename Body>
void change(const Lockable& target, bool repairs, const Body& body) {
  LockCell& slot = target.segment->cell(target.index);
  bool began = false;
  try {
    body([&target, &began] {
      begin_writing(target);
      began = true;
    });
  } catch (...) {
    if (began) mark_torn(slot);
    throw;
  }
  if (repairs) clear_torn(slot);
}

// Waits for a version above `newer_than`, and returns it. Throws Torn or Timeout.
std::uint64_t wait_for_version(const Lockable& target, std::uint64_t newer_than, Timeout timeout);

}  // namespace tensord::shm
