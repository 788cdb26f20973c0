// The locks that the daemon holds for Lock streams, by their tokens.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "server/values/attachments.h"
#include "server/values/call.h"
#include "shm/lock/guard_state.h"

namespace tensord::server {

using Versions = std::map<std::string, std::uint64_t>;

// One stream's locks, in a session of their own. Thread-safe.
class HeldLock {
 public:
  struct Request {
    std::vector<std::string> read;
    std::vector<std::string> write;
    bool allow_torn = false;
    bool repair = false;
    Timeout timeout = kForever;
  };

  // One call's exclusive use of the locks, which delays their release.
  using Turn = std::unique_lock<std::timed_mutex>;

  HeldLock(const CallContext& call, const Request& request);

  // Waits until the thread is interrupted. Throws Closed if the locks have gone.
  Turn take_turn();
  bool is_awaited() const noexcept { return waiting_ > 0; }

  // What the names stood for when they were locked.
  const Bindings& bindings() const noexcept { return attachments_.bindings(); }

  // These need the turn.
  const std::shared_ptr<shm::GuardState>& guard() const noexcept { return guard_; }
  std::optional<shm::Mode> mode_of(const shm::Lockable& lock) const;  // Nothing if it is not held.
  bool was_changed(const shm::Lockable& lock) const { return changed_.contains(lock.key()); }
  void note_change(const shm::Lockable& lock) { changed_.insert(lock.key()); }
  Versions versions() const;
  Versions release();

  // Returns whether they have been released.
  bool await_release(std::chrono::milliseconds longest);

  // Unless they have been released: tears what is held for writing, and lets go.
  void revoke() noexcept;
  bool is_revoked() const noexcept { return revoked_; }

 private:
  Attachments attachments_;
  std::map<std::string, Target> named_;  // The tensors that the request names one by one.
  shm::Liveness& liveness_;

  std::timed_mutex turn_;
  std::shared_ptr<shm::GuardState> guard_ = std::make_shared<shm::GuardState>();
  std::set<shm::LockKey> changed_;  // By calls with the token.
  std::atomic<int> waiting_{0};
  std::atomic<bool> revoked_{false};

  std::mutex mutex_;
  std::condition_variable released_changed_;
  std::atomic<bool> released_{false};  // Set with both the turn and the mutex.
};

// Thread-safe.
class HeldLocks {
 public:
  // Returns a new, unguessable token.
  std::string add(std::shared_ptr<HeldLock> lock);
  void remove(const std::string& token) noexcept;

  // Throws Closed.
  std::shared_ptr<HeldLock> find(const std::string& token);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<HeldLock>> locks_;
};

}  // namespace tensord::server
