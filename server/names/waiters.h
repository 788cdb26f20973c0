// The calls that wait for a name to change. A change wakes only those that it concerns, so that
// thousands of them slow nobody down.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <string_view>

#include "os/deadline.h"

namespace tensord::server {

// Thrown by a call that gave up waiting because its client left or the daemon is stopping.
struct Interrupted : std::exception {};

// Whether the caller has stopped caring.
using Cancelled = std::function<bool()>;

// Its owner's mutex guards it.
class Waiters {
 public:
  struct Topic {
    std::string_view text;
    bool is_prefix = false;
  };

  explicit Waiters(std::size_t limit) : limit_(limit) {}

  // Returns after a change to such a name, at the deadline, or after a moment. Throws Interrupted,
  // or OutOfMemory if too many calls wait already.
  void pause(std::unique_lock<std::mutex>& lock, Topic topic, const Deadline& deadline,
             const Cancelled& cancelled);

  void wake(std::string_view name);

  // Ends every wait, now and from now on.
  void interrupt();

 private:
  struct Waiter {
    Topic topic;
    std::condition_variable changed;
  };

  std::size_t limit_;
  std::list<Waiter> waiters_;
  bool interrupted_ = false;
};

}  // namespace tensord::server
