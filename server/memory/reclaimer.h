// Frees the segments that nobody needs: in the background, and at once when their room is wanted.
#pragma once

#include <functional>

#include "server/catalog/catalog.h"
#include "server/memory/budget.h"
#include "server/memory/handover.h"
#include "server/memory/warm_pool.h"

namespace tensord::server {

// Thread-safe.
class Reclaimer {
 public:
  // The last resort: lets go of segments with that many bytes on the GPU, or on the host if it is
  // null, and returns true. Or it lets go of none.
  using GiveUp = std::function<bool(const cuda::Gpu*, std::uint64_t)>;

  // Removes this store's files that the snapshot does not list.
  Reclaimer(Catalog& catalog, const Snapshot& snapshot, SegmentTable& table, Handover& handover,
            const SegmentFiles& files, GpuMemory& gpus, Budget& budget, GiveUp give_up);

  // Call once every name has its lease.
  [[nodiscard]] std::jthread start_janitor();

  // Charges the bytes to the budget, or throws OutOfMemory if no freeing makes room for them.
  // Returns a warm file to recycle, if there is one of about that size.
  std::optional<shm::SegmentId> reserve(std::uint64_t bytes);

  // Whether the last resort has freed enough for an allocation that has failed on the GPU.
  bool make_room_on(const cuda::Gpu& gpu, std::uint64_t bytes);

  void sweep(SegmentTable::Probe probe);

  // Exact, since it sweeps first.
  Usage usage();

 private:
  void free(const SegmentTable::Unused& unused) TENSORD_REQUIRES(removal_mutex_);
  void empty_pool(Clock::time_point expired_by);

  Catalog& catalog_;
  SegmentTable& table_;
  Handover& handover_;
  const SegmentFiles& files_;
  GpuMemory& gpus_;
  Budget& budget_;
  GiveUp give_up_;
  WarmPool pool_;        // Its files are still charged to the budget.
  Mutex removal_mutex_;  // Removing files is slow, and whoever needs the room waits for it here.
};

}  // namespace tensord::server
