#include "server/memory/recent_mappings.h"

#include <algorithm>

namespace tensord::server {
namespace {

// Their page tables are not charged to the store, so they are few and brief.
constexpr std::size_t kMostMappings = 32;
constexpr std::chrono::seconds kLongestIdle{2};

}  // namespace

RecentMappings::Mapped RecentMappings::find(shm::SegmentId id) {
  const MutexLock lock(mutex_);
  const auto found =
      std::ranges::find(recent_, id, [](const Recent& each) { return each.segment->id(); });
  if (found == recent_.end()) return nullptr;
  found->used_at = Clock::now();
  recent_.splice(recent_.begin(), recent_, found);
  return found->segment;
}

void RecentMappings::keep(Mapped segment) {
  const shm::SegmentId id = segment->id();
  std::size_t others = 0;
  forget_if(
      [&](const Recent& each) { return each.segment->id() == id || ++others >= kMostMappings; });
  const MutexLock lock(mutex_);
  recent_.push_front({std::move(segment), Clock::now()});
  alarm_.ring_by(recent_.back().used_at + kLongestIdle);
}

void RecentMappings::forget(shm::SegmentId id) {
  forget_if([id](const Recent& each) { return each.segment->id() == id; });
}

void RecentMappings::forget_idle() {
  const Clock::time_point now = Clock::now();
  forget_if([now](const Recent& each) { return each.used_at + kLongestIdle <= now; });
  const MutexLock lock(mutex_);
  if (!recent_.empty()) alarm_.ring_by(recent_.back().used_at + kLongestIdle);
}

template <typename Predicate>
void RecentMappings::forget_if(const Predicate& is_unwanted) {
  std::list<Recent> unwanted;
  const MutexLock lock(mutex_);
  for (auto next = recent_.begin(); next != recent_.end();) {
    const auto each = next++;
    if (is_unwanted(*each)) unwanted.splice(unwanted.end(), recent_, each);
  }
}

}  // namespace tensord::server
