// Pins keep a segment for a reference that is on its way to another process, where the kernel
// cannot see it. They are in the catalog, so they survive a restart.
#pragma once

#include <set>
#include <unordered_map>

#include "server/catalog/catalog.h"
#include "server/memory/segment_table.h"

namespace tensord::server {

// Thread-safe.
class Pins {
 public:
  static constexpr std::size_t kMost = 1'000'000;

  Pins(Catalog& catalog, const std::vector<PinRecord>& adopted, SegmentTable& table);

  // Both do nothing the second time. A pin lasts a year at most.
  void add(std::uint64_t id, shm::SegmentId segment, const shm::Ticket& ticket,
           std::uint64_t lifetime_micros);
  void remove(std::uint64_t id);

 private:
  struct Pin {
    SegmentTable::Lease lease;
    WallClock::time_point expiry;
  };

  void insert(const PinRecord& record, SegmentTable::Lease lease) TENSORD_REQUIRES(mutex_);
  void erase(std::uint64_t id) TENSORD_REQUIRES(mutex_);
  void schedule() TENSORD_REQUIRES(mutex_);
  void expire();

  Catalog& catalog_;
  SegmentTable& table_;
  Mutex mutex_;
  std::unordered_map<std::uint64_t, Pin> pins_ TENSORD_GUARDED_BY(mutex_);
  std::set<std::pair<WallClock::time_point, std::uint64_t>> expiries_ TENSORD_GUARDED_BY(mutex_);
  Alarm alarm_;
  std::jthread thread_;
};

}  // namespace tensord::server
