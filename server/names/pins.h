// Pins keep a segment for a reference that is on its way to another process, where the kernel
// cannot see it. They are in the catalog, so they survive a restart.
#pragma once

#include <condition_variable>
#include <set>
#include <thread>
#include <unordered_map>

#include "server/memory/segment_table.h"

namespace tensord::server {

// Thread-safe.
class Pins {
 public:
  static constexpr std::size_t kMost = 1'000'000;

  Pins(Catalog& catalog, const std::vector<PinRecord>& adopted, SegmentTable& table);

  // Both do nothing the second time.
  void add(std::uint64_t id, shm::SegmentId segment, const shm::Ticket& ticket,
           std::chrono::microseconds lifetime);
  void remove(std::uint64_t id);

 private:
  struct Pin {
    SegmentTable::Lease lease;
    WallClock::time_point expiry;
  };

  // These need mutex_.
  void insert(const PinRecord& record, SegmentTable::Lease lease);
  void erase(std::uint64_t id);

  void expire(const std::stop_token& stop);

  Catalog& catalog_;
  SegmentTable& table_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Pin> pins_;
  std::set<std::pair<WallClock::time_point, std::uint64_t>> expiries_;
  WallClock::time_point due_ = WallClock::time_point::max();  // When the thread next looks.
  std::condition_variable_any wake_;
  std::jthread thread_;
};

}  // namespace tensord::server
