#include "server/values/quota.h"

#include <algorithm>

namespace tensord::server {

bool Quota::Share::resize(std::uint64_t amount, Clock::duration wait) {
  if (amount == amount_) return true;
  const Clock::time_point now = Clock::now();
  MutexLock lock(quota_.mutex_);
  const std::uint64_t old = amount_;
  while (!quota_.has_room(old, amount)) {
    if (Clock::now() >= now + wait) return false;
    quota_.has_shrunk_.wait_until(lock, now + wait);
  }
  if (amount != 0) quota_.amounts_.insert(amount);
  if (old != 0) quota_.amounts_.erase(quota_.amounts_.find(old));
  quota_.total_ += amount - old;
  amount_ = amount;
  quota_.expect_change();
  if (amount > old) return true;
  // Thousands may be waiting for a place, and only one can have it.
  if (old == 1) {
    quota_.has_shrunk_.notify_one();
  } else {
    quota_.has_shrunk_.notify_all();
  }
  return true;
}

bool Quota::has_room(std::uint64_t from, std::uint64_t to) const {
  if (to < from) return true;
  const std::uint64_t total = total_ - from + to;
  if (largest_ == Largest::kCounts) return total <= limit_;
  const std::uint64_t largest = amounts_.empty() ? 0 : *amounts_.rbegin();
  const std::uint64_t for_small_ones = to > limit_ / 16 && from != largest ? limit_ / 8 : 0;
  return total - std::max(to, largest) <= limit_ - for_small_ones;
}

}  // namespace tensord::server
