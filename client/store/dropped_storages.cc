#include "client/store/dropped_storages.h"

#include <algorithm>

#include "client/store/fork_count.h"
#include "client/store/holds.h"
#include "shm/reuse.h"

namespace tensord::client {
namespace {

using shm::ReuseMarks;

// Returns whether the daemon still allows reuse. If not, the segment is left marked as idle.
bool set_idle(const shm::Segment& segment, bool is_idle) noexcept {
  auto& marks = *reinterpret_cast<ReuseMarks*>(&segment.control()[shm::kReuseOffset]);
  const std::atomic_ref idle(marks.idle);
  idle = is_idle ? ReuseMarks::kMarked : 0;
  if (std::atomic_ref(marks.allowed) == ReuseMarks::kMarked) return true;
  idle = ReuseMarks::kMarked;
  return false;
}

}  // namespace

// In each of these, unmapping happens outside the mutex.

// It outlives the weak pointers, so it lets go of the mapping by itself.
struct DroppedStorages::Deleter {
  void operator()(const shm::Segment* /*segment*/) noexcept {
    held.reset();
    Entry dropped = std::move(entry);
    if (const std::shared_ptr<DroppedStorages> storages = owner.lock())
      storages->keep(std::move(dropped));
  }

  std::weak_ptr<DroppedStorages> owner;  // Reset, under fork_mutex(), by never_reuse().
  SegmentPtr held;
  Entry entry;
};

bool DroppedStorages::Entry::is_fresh(Clock::time_point now) const {
  return forks == fork_count() && now < expiry;
}

DroppedStorages::SegmentPtr DroppedStorages::keep_once_dropped(const SegmentPtr& mapped,
                                                               SegmentPtr held,
                                                               const Storage& storage) {
  Entry entry{nullptr, {}, storage, Clock::now() + shm::kReuseTime};
  if (mapped->header().is_sparse != 0) {
    entry.slab = mapped;
  } else if (shm::has_reuse_marks(mapped->header())) {
    entry.whole = mapped;
  } else {
    return held;
  }
  {
    const std::lock_guard lock(fork_mutex());
    entry.forks = fork_count();
  }
  return lend(std::move(entry), std::move(held));
}

void DroppedStorages::never_reuse(const SegmentPtr& segment) {
  const std::lock_guard lock(fork_mutex());
  if (auto* const deleter = std::get_deleter<Deleter>(segment)) deleter->owner.reset();
}

std::optional<DroppedStorages::Reused> DroppedStorages::take(DaemonLink& link,
                                                             std::uint64_t bytes) {
  const Clock::time_point now = Clock::now();
  Entry entry;
  {
    const std::lock_guard lock(fork_mutex());
    const auto found = std::find_if(dropped_.rbegin(), dropped_.rend(), [&](const Entry& each) {
      const std::uint64_t room = each.storage.byte_size;
      return room >= bytes && room - bytes <= bytes / 8 && each.is_fresh(now);
    });
    if (found == dropped_.rend()) return std::nullopt;
    entry = std::move(*found);
    dropped_.erase(std::next(found).base());
    if (entry.whole && !set_idle(*entry.whole, false)) return std::nullopt;
  }
  const Storage storage{entry.storage.lock_index, entry.storage.byte_offset, bytes};
  const SegmentPtr slab = entry.slab.lock();
  SegmentPtr held = slab ? hold(link, slab, storage.lock_index) : entry.whole;
  if (!held) return std::nullopt;
  std::construct_at(&held->cell(storage.lock_index));
  return Reused{lend(std::move(entry), std::move(held)), storage};
}

void DroppedStorages::forget_expired() {
  const Clock::time_point now = Clock::now();
  std::vector<Entry> expired;
  const std::lock_guard lock(fork_mutex());
  for (auto entry = dropped_.begin(); entry != dropped_.end();) {
    if (entry->is_fresh(now)) {
      ++entry;
    } else {
      expired.push_back(std::move(*entry));
      entry = dropped_.erase(entry);
    }
  }
}

void DroppedStorages::clear() {
  std::vector<Entry> all;
  const std::lock_guard lock(fork_mutex());
  std::ranges::move(dropped_, std::back_inserter(all));
  dropped_.clear();
}

DroppedStorages::SegmentPtr DroppedStorages::lend(Entry entry, SegmentPtr held) {
  const shm::Segment* const segment = held.get();
  return {segment, Deleter{weak_from_this(), std::move(held), std::move(entry)}};
}

void DroppedStorages::keep(Entry entry) noexcept {
  const Clock::time_point now = Clock::now();
  Entry oldest;
  const std::lock_guard lock(fork_mutex());
  if (!entry.is_fresh(now) || (entry.whole && !set_idle(*entry.whole, true))) return;
  if (dropped_.size() == kMostKept) {
    oldest = std::move(dropped_.front());
    dropped_.erase(dropped_.begin());
  }
  dropped_.push_back(std::move(entry));
}

}  // namespace tensord::client
