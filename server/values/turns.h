// Lets only a few calls at once do the same thing, while the rest sleep.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "server/values/quota.h"

namespace tensord::server {

// Thread-safe.
class Turns {
  struct Line {
    explicit Line(std::size_t most_at_once) : quota(most_at_once) {}
    Quota quota;
    std::size_t users = 0;
  };
  using Lines = std::map<std::string, Line>;

 public:
  // A place among the calls with that key.
  class Place {
   public:
    Place(Turns& turns, std::string key) : turns_(turns) {
      const MutexLock lock(turns.mutex_);
      line_ = turns.lines_.try_emplace(std::move(key), turns.most_at_once_).first;
      ++line_->second.users;
      share_.emplace(line_->second.quota);
    }
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place() {
      share_.reset();
      const MutexLock lock(turns_.mutex_);
      if (--line_->second.users == 0) turns_.lines_.erase(line_);
    }

    // Whether its turn has come within that time. It lasts until the place is destroyed.
    bool await_turn(Clock::duration longest) { return share_.value().resize(1, longest); }

   private:
    Turns& turns_;
    Lines::iterator line_;
    std::optional<Quota::Share> share_;
  };

  explicit Turns(std::size_t most_at_once) : most_at_once_(most_at_once) {}

 private:
  const std::size_t most_at_once_;
  Mutex mutex_;
  Lines lines_ TENSORD_GUARDED_BY(mutex_);
};

}  // namespace tensord::server
