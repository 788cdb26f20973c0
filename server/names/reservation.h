#pragma once

#include <set>
#include <string>

#include "server/names/waiters.h"

namespace tensord::server {

using NameSet = std::set<std::string, std::less<>>;

// Puts a name into a set, and lets go of the mutex that guards that, for as long as it lives. Then
// it wakes whoever waits for the name.
class Reservation {
 public:
  Reservation(NameSet& set, std::string_view name, Waiters& waiters,
              std::unique_lock<std::mutex>& lock)
      : set_(set), waiters_(waiters), lock_(lock), position_(set.emplace(name).first) {
    lock.unlock();
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {
    lock_.lock();
    waiters_.wake(*position_);
    set_.erase(position_);
  }

 private:
  NameSet& set_;
  Waiters& waiters_;
  std::unique_lock<std::mutex>& lock_;
  NameSet::iterator position_;
};

}  // namespace tensord::server
