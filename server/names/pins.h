// A pin keeps a segment for a reference that is on its way to another process, where the kernel
// cannot see it. Pins are in the catalog, so they survive a restart. The catalog does not say which
// tensor of a slab a pin is for, so after a restart it keeps them all.
//
// A pin ends when its reference is claimed, or at its expiry. Once its sender has gone it is an
// *orphan*: the reference may still be in a queue, so it is given up only to make room.
#pragma once

#include <set>
#include <unordered_map>

#include "server/memory/reclaimer.h"
#include "shm/liveness.h"

namespace tensord::server {

// Thread-safe.
class Pins {
 public:
  static constexpr std::size_t kMost = 1'000'000;

  Pins(Catalog& catalog, const std::vector<PinRecord>& adopted, SegmentTable& table,
       Reclaimer& reclaimer, const shm::Liveness& liveness);

  // Both do nothing the second time. A pin without a sender lasts a year at most.
  void add(std::uint64_t id, shm::SegmentId segment, const shm::Ticket& ticket,
           std::uint64_t lifetime_micros, Sender sender = {});
  void remove(std::uint64_t id);

  void remove_carried_by(std::uint64_t carrier);

  // Ends those that nobody can claim any longer. It also happens in the background.
  void expire();

  // Ends the oldest orphans that alone keep that many bytes on the GPU, or on the host if it is
  // null. If all of them would not be enough, it ends none and returns false.
  bool give_up_orphans(const cuda::Gpu* gpu, std::uint64_t bytes);

  // One for each sender and name.
  std::vector<Holder> survey();

 private:
  struct Pin {
    PinRecord record;
    SegmentTable::Lease lease;
    DescriptionCharge charge{};
  };

  void insert(PinRecord record, SegmentTable::Lease lease) TENSORD_REQUIRES(mutex_);
  void erase(std::uint64_t id) TENSORD_REQUIRES(mutex_);
  void schedule() TENSORD_REQUIRES(mutex_);
  void make_room() TENSORD_REQUIRES(mutex_);
  std::vector<const Pin*> orphans() const TENSORD_REQUIRES(mutex_);  // Oldest first.

  Catalog& catalog_;
  SegmentTable& table_;
  Reclaimer& reclaimer_;
  const shm::Liveness& liveness_;
  Mutex mutex_;
  std::unordered_map<std::uint64_t, Pin> pins_ TENSORD_GUARDED_BY(mutex_);
  std::set<std::pair<WallClock::time_point, std::uint64_t>> expiries_ TENSORD_GUARDED_BY(mutex_);
  std::set<std::uint64_t> ending_with_sender_ TENSORD_GUARDED_BY(mutex_);
  Alarm alarm_;
  std::jthread thread_;
};

}  // namespace tensord::server
