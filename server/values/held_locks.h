// The locks that the daemon holds for Lock streams, by their tokens.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <unordered_map>

#include "server/values/attachments.h"

namespace tensord::server {

using Versions = std::map<std::string, std::uint64_t>;

// One stream's locks, in a session of their own. Thread-safe. The thread that makes one must take
// no other lock until it has ended.
class HeldLock {
 public:
  struct Request {
    std::vector<std::string> read;
    std::vector<std::string> write;
    bool allow_torn = false;
    bool repair = false;
    Timeout timeout = kForever;
  };

  struct Slot {
    shm::Mode mode = shm::Mode::kRead;
    bool was_changed = false;  // By a call with the token.
  };

  // One call's exclusive use of the locks, which delays their release.
  using Turn = std::unique_lock<std::timed_mutex>;

  HeldLock(ServerState& store, const shm::Principal& holder, const Request& request);

  // Waits until the thread is interrupted. Throws Closed if the locks have gone.
  Turn take_turn();
  bool is_awaited() const noexcept { return waiting_ > 0; }

  // These need the turn. find() is null for a storage that is not held.
  Slot* find(shm::LockKey key);
  Versions versions() const;
  Versions release();

  // Returns whether they have been released.
  bool await_release(std::chrono::milliseconds longest);

  // Unless they have been released: tears what is held for writing, and lets go.
  void revoke() noexcept;
  bool is_revoked() const noexcept { return revoked_; }

 private:
  Attachments attachments_;
  std::vector<std::pair<Target, shm::Mode>> targets_;
  std::map<std::string, std::size_t> named_;  // The tensors in the request, as indices of those.
  bool repairs_;
  shm::Liveness& liveness_;

  std::timed_mutex turn_;
  std::map<shm::LockKey, Slot> slots_;
  shm::LockSet locks_;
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
