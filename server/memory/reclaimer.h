// Frees the segments that nobody needs: in the background, and at once when their room is wanted.
#pragma once

#include <functional>

#include "server/catalog/catalog.h"
#include "server/memory/handover.h"
#include "server/memory/heap.h"
#include "server/memory/warm_pool.h"

namespace tensord::server {

class Reclaimer;

// A share of the budget for what the daemon and its catalog say about names and pins.
class DescriptionCharge {
 public:
  DescriptionCharge() = default;
  DescriptionCharge(DescriptionCharge&& other) noexcept
      : owner_(other.owner_), bytes_(std::exchange(other.bytes_, 0)) {}
  DescriptionCharge& operator=(DescriptionCharge&&) = delete;
  ~DescriptionCharge();

  std::uint64_t bytes() const noexcept { return bytes_; }

 private:
  friend class Reclaimer;

  Reclaimer* owner_ = nullptr;
  std::uint64_t bytes_ = 0;
};

// Thread-safe.
class Reclaimer {
 public:
  // The last resort: lets go of segments with that many bytes on the GPU, or on the host if it is
  // null, and returns true. Or it lets go of none.
  using GiveUp = std::function<bool(const cuda::Gpu*, std::uint64_t)>;

  // The end of an OutOfMemory's message, as from explain_shortage().
  using Explain = std::function<std::string(bool is_of_tmpfs)>;

  // Removes this store's files that the snapshot does not list.
  Reclaimer(Catalog& catalog, const Snapshot& snapshot, SegmentTable& table, Handover& handover,
            const SegmentFiles& files, GpuMemory& gpus, Budget& budget, GiveUp give_up,
            Explain explain);
  Reclaimer(const Reclaimer&) = delete;
  Reclaimer& operator=(const Reclaimer&) = delete;
  ~Reclaimer() { empty_pool(); }  // The next daemon would not reuse it.

  // Call once every name has its lease.
  [[nodiscard]] std::jthread start_janitor();

  // Charges the bytes to the budget, or throws OutOfMemory if no freeing makes room for them.
  // reserve() returns a warm file to recycle, if there is one of about that size.
  std::optional<shm::SegmentId> reserve(std::uint64_t bytes);
  void charge(std::uint64_t bytes);

  // Raises a charge to that many bytes. It throws likewise, unless what is charged for must be kept
  // in any case.
  enum class IfFull { kRefuse, kOverdraw };
  void raise(DescriptionCharge& charge, std::uint64_t bytes, IfFull if_full = IfFull::kRefuse);

  HeapTrimmer& heap() noexcept { return heap_; }

  // Whether the last resort has freed enough for an allocation that has failed on the GPU.
  bool make_room_on(const cuda::Gpu& gpu, std::uint64_t bytes);

  void sweep(SegmentTable::Probe probe);

  // For a name that has lost its segment: to `next`, or to a deletion if that is null.
  void note_rebound(const std::string& name, const SegmentRecord* next);

  // For a shortage that the budget could not foresee. Returns whether anything was in it.
  bool empty_pool();

  // Exact, since it sweeps first. It lacks what measure_machine() adds.
  Usage usage();

 private:
  friend class DescriptionCharge;

  std::optional<shm::SegmentId> make_room(std::uint64_t bytes, bool may_recycle);
  void free(const SegmentTable::Unused& unused) TENSORD_REQUIRES(removal_mutex_);
  std::optional<shm::SegmentId> take_warm(std::uint64_t bytes);
  void discard(const WarmPool::File& file) TENSORD_REQUIRES(removal_mutex_);
  std::uint64_t discard_least_wanted();
  void discard_expired();
  void yield_to_pressure(std::uint64_t coming_bytes);

  Catalog& catalog_;
  SegmentTable& table_;
  Handover& handover_;
  const SegmentFiles& files_;
  GpuMemory& gpus_;
  Budget& budget_;
  GiveUp give_up_;
  Explain explain_;
  HeapTrimmer heap_;
  std::atomic<std::uint64_t> description_bytes_{0};
  WarmPool pool_;        // Its files are still charged to the budget.
  Mutex removal_mutex_;  // Removing files is slow, and whoever needs the room waits for it here.
};

}  // namespace tensord::server
