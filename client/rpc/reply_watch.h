// Watches for a quick reply before its caller sleeps. Waking a thread on an idle core can take as
// long as the daemon takes for a small call.
#pragma once

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <functional>

#include "os/deadline.h"

namespace tensord::client {

// For one connection. Not thread-safe.
class ReplyWatch {
 public:
  // Whether the socket has become readable in time. Where that fails, as on a busy machine, it
  // tries more and more rarely. It calls `meanwhile`, if there is one, after each look in vain.
  bool sees_reply_on(int fd, const std::function<void()>& meanwhile = {}) {
    constexpr std::chrono::microseconds kLongest{250};
    constexpr int kMostSkipped = 255;
    if (to_skip_ > 0) {
      --to_skip_;
      return false;
    }
    const Clock::time_point end = Clock::now() + kLongest;
    // The daemon's thread may be waiting for this core.
    for (pollfd watched{fd, POLLIN, 0}; Clock::now() < end; sched_yield()) {
      if (poll(&watched, 1, 0) > 0) {
        penalty_ = std::max(penalty_ - 1, 0);
        return true;
      }
      if (meanwhile) meanwhile();
    }
    to_skip_ = penalty_;
    penalty_ = std::min(2 * penalty_ + 1, kMostSkipped);
    return false;
  }

 private:
  int to_skip_ = 0;
  int penalty_ = 0;
};

}  // namespace tensord::client
