// The life of segments: the budget, who still needs each one, and the warm pool.
//
// A segment lives while the daemon holds a Lease on it (for a name, a pin or a call), while its
// client is about to attach, or while any process maps it. The kernel keeps track
// of the last, so that needs nothing from clients and survives the daemon's restart.
#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>

#include "server/catalog/catalog.h"
#include "server/memory/gpu_memory.h"
#include "server/memory/segment_files.h"

namespace tensord::server {

struct Usage {
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;
  std::uint64_t unnamed_bytes = 0;
  std::uint64_t stranded_bytes = 0;
  std::uint64_t pooled_bytes = 0;
  std::uint64_t segment_count = 0;
  std::uint64_t deleted_bytes = 0;
};

// Thread-safe. Leases must not outlive it.
class SegmentTable {
  struct Row;

 public:
  // Keeps a segment alive on behalf of some of its bytes. Dropping one frees nothing by itself, so
  // a daemon that stops leaves every segment for the next.
  class Lease {
   public:
    Lease(Lease&& other) noexcept
        : table_(other.table_),
          segment_(std::exchange(other.segment_, nullptr)),
          bytes_(other.bytes_) {}
    Lease& operator=(Lease&&) = delete;
    ~Lease();

    const SegmentRecord& record() const noexcept { return segment_->record; }

   private:
    friend class SegmentTable;
    Lease(SegmentTable& table, Row& segment,
          std::optional<std::uint64_t> bytes);  // With the mutex held.

    SegmentTable* table_;
    Row* segment_;
    std::optional<std::uint64_t> bytes_;  // None if it is not for a name.
  };

  struct Created {
    Lease lease;
    bool is_zeroed;  // Otherwise the data is that of an earlier segment.
  };

  struct Carved {
    Lease lease;
    Storage storage;
  };

  // Let go of it as soon as the descriptors are sent.
  struct Opened {
    std::unique_lock<std::mutex> handover;
    Fd file;
    int gpu_descriptor;  // Valid while `file` is open, or -1.
  };

  // Adopts the snapshot's segments, and removes this store's files that it does not list.
  SegmentTable(Catalog& catalog, const Snapshot& snapshot, const SegmentFiles& files,
               GpuMemory& gpus, std::uint64_t limit_bytes);

  // Call once every name has its lease. Until it is destroyed, the thread frees what nobody needs.
  [[nodiscard]] std::jthread start_janitor();

  // Throws OutOfMemory with what is needed and what is free.
  Created create(const MemorySpace& space, SegmentKind kind, std::uint32_t lock_count,
                 std::uint64_t data_bytes);

  // The next bytes and lock of a slab, which are zeros and were never handed out before. Nothing
  // if there is no such slab of that kind in that place, or no room in it.
  std::optional<Carved> carve(shm::SegmentId slab, const MemorySpace& space, SegmentKind kind,
                              std::uint64_t bytes);

  // The size of the data area, or 0 if the segment is gone.
  std::uint64_t data_bytes(shm::SegmentId id);

  // These throw NotFound if the segment is gone or the ticket is wrong. Only the daemon itself may
  // go without a ticket. lease() is for a name, and keep() is not.
  Lease lease(shm::SegmentId id, const shm::Ticket* ticket, std::uint64_t bytes);
  Lease keep(shm::SegmentId id, const shm::Ticket* ticket);
  Opened open_for_client(shm::SegmentId id, const shm::Ticket& ticket);

  // Keeps a new allocation for a while, or until someone attaches to it or names it.
  void await_client(const Lease& lease);

  // For a segment that may be mapped by name, where the kernel tells us nothing of its users.
  void bar_from_pool(const Lease& lease);

  // For a segment that has just lost a name.
  void retire(const Lease& lease, std::uint32_t lock_index);

  // Exact: frees whatever is no longer needed first.
  Usage usage();

 private:
  struct Row {
    SegmentRecord record;
    std::uint32_t leases = 0;
    std::uint32_t names = 0;
    std::uint64_t leased_bytes = 0;
    std::uint32_t carved_locks = 0;
    std::uint64_t carved_bytes = 0;
    Clock::time_point kept_until{};  // For a client on its way, or the kernels of one that died.
    bool was_found_unused = false;
    bool may_be_pooled = true;
    bool had_a_name = false;
    // While it has no lease:
    std::list<Row*>::iterator position{};  // In unleased_.
    Clock::time_point next_probe{};
    Clock::duration probe_interval{};
  };

  struct Warm {
    shm::SegmentId id;
    std::uint64_t bytes;
    Clock::time_point expiry;
  };

  enum class Probe { kDue, kLatest, kAll };

  GpuBuffer allocate_on_gpu(shm::SegmentId id, const MemorySpace& space, std::uint64_t bytes);
  std::optional<shm::SegmentId> reserve(std::uint64_t bytes);
  void sweep(Probe probe);
  void empty_pool(Clock::time_point expired_by);

  // These need mutex_.
  bool is_needed(Row& segment, Clock::time_point now);
  Row& insert(const SegmentRecord& record);
  Row& find(shm::SegmentId id, const shm::Ticket* ticket);
  void watch(Row& segment);
  void wake_janitor_by(Clock::time_point time);

  Catalog& catalog_;
  const SegmentFiles& files_;
  GpuMemory& gpus_;
  const std::uint64_t limit_bytes_;

  // Held while the daemon has a client's descriptor open, which makes the segment look used.
  std::mutex handover_mutex_;

  // Held, before mutex_, while files are removed. That is slow, and whoever needs the room waits.
  std::mutex removal_mutex_;

  std::mutex mutex_;
  std::unordered_map<shm::SegmentId, Row> segments_;
  std::list<Row*> unleased_;  // The latest first.
  std::list<Warm> pool_;      // The oldest first.
  std::uint64_t used_bytes_ = 0;
  std::uint64_t pooled_bytes_ = 0;
  std::condition_variable_any janitor_wake_;
  Clock::time_point janitor_due_ = Clock::time_point::max();
};

}  // namespace tensord::server
