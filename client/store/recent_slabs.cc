#include "client/store/recent_slabs.h"

#include <vector>

#include "client/store/holds.h"

namespace tensord::client {
namespace {

constexpr std::chrono::seconds kKeptFor{5};
constexpr std::size_t kMostKept = 512;  // Each takes two or three of a process's 65,000 mappings.

}  // namespace

// In each of these, unmapping happens outside the mutex.

void RecentSlabs::note_use(const std::shared_ptr<const shm::Segment>& segment) {
  if (!keeps_only_what_is_held(*segment)) return;
  const std::lock_guard lock(fork_mutex());
  if (last_uses_.size() < kMostKept || last_uses_.contains(segment))
    last_uses_[segment] = Clock::now();
}

void RecentSlabs::forget_unused() {
  const Clock::time_point now = Clock::now();
  std::vector<std::shared_ptr<const shm::Segment>> unused;
  const std::lock_guard lock(fork_mutex());
  if (now < next_sweep_) return;
  next_sweep_ = now + std::chrono::seconds(1);
  for (const auto& [slab, last_use] : last_uses_) {
    if (now - last_use > kKeptFor) unused.push_back(slab);
  }
  for (const auto& slab : unused) last_uses_.erase(slab);
}

void RecentSlabs::forget(const std::shared_ptr<const shm::Segment>& slab) {
  const std::lock_guard lock(fork_mutex());
  last_uses_.erase(slab);
}

void RecentSlabs::clear() {
  LastUses all;
  const std::lock_guard lock(fork_mutex());
  all.swap(last_uses_);
}

}  // namespace tensord::client
