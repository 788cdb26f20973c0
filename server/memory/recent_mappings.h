// The daemon's latest mappings, for the next calls on the same segments. To map one and fault its
// pages in takes several times as long as a small call does.
#pragma once

#include <list>
#include <memory>

#include "server/memory/alarm.h"
#include "shm/segment.h"

namespace tensord::server {

// Thread-safe. It keeps no segment from being freed: whoever frees one calls forget().
class RecentMappings {
 public:
  using Mapped = std::shared_ptr<const shm::Segment>;

  // The alarm rings when forget_idle() is due.
  explicit RecentMappings(Alarm& alarm) : alarm_(alarm) {}

  Mapped find(shm::SegmentId id);  // Null if there is none.

  // The caller has a lease on it.
  void keep(Mapped segment);

  void forget(shm::SegmentId id);
  void forget_idle();

 private:
  struct Recent {
    Mapped segment;
    Clock::time_point used_at;
  };

  // They are unmapped outside the mutex, since that can take long.
  template <typename Predicate>
  void forget_if(const Predicate& is_unwanted);

  Alarm& alarm_;
  Mutex mutex_;
  std::list<Recent> recent_ TENSORD_GUARDED_BY(mutex_);  // The latest first.
};

}  // namespace tensord::server
