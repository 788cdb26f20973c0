// The segments that exist, and who still needs each.
//
// A segment is needed while the daemon holds a Lease on it (for a name, a pin or a call), while its
// client is about to attach, or while any process maps it. The kernel keeps track of the last, so
// that needs nothing from clients and survives the daemon's restart.
#pragma once

#include <list>
#include <unordered_map>

#include "server/memory/alarm.h"
#include "server/memory/gpu_memory.h"
#include "server/memory/segment_files.h"
#include "server/memory/slab.h"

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
        : table_(other.table_), row_(std::exchange(other.row_, nullptr)), bytes_(other.bytes_) {}
    Lease& operator=(Lease&&) = delete;
    ~Lease();

    const SegmentRecord& record() const noexcept { return row_->record; }

   private:
    friend class SegmentTable;
    Lease(SegmentTable& table, Row& row, std::optional<std::uint64_t> bytes);  // Under the mutex.

    SegmentTable* table_;
    Row* row_;
    std::optional<std::uint64_t> bytes_;  // None if it is not for a name.
  };

  struct Carved {
    Lease lease;
    Storage storage;
  };

  struct Unused {
    SegmentRecord record;
    bool may_be_pooled;
  };

  // Which of the segments without a lease to ask the kernel about: those whose back-off has run
  // out, the few that lost their lease last, or all.
  enum class Probe { kDue, kLatest, kAll };

  SegmentTable(const std::vector<SegmentRecord>& adopted, const SegmentFiles& files);

  Lease add(const SegmentRecord& record);

  // The next bytes and lock of a slab, which are zeros and were never handed out before. Nothing
  // if there is no such slab of that kind in that space, or no room in it.
  std::optional<Carved> carve(shm::SegmentId slab, const MemorySpace& space, SegmentKind kind,
                              std::uint64_t bytes);

  // The size of the data area, or 0 if the segment is gone.
  std::uint64_t data_bytes(shm::SegmentId id);

  // These throw NotFound if the segment is gone or the ticket is wrong. Only the daemon itself may
  // go without a ticket. lease() is for a name, and keep() is not.
  Lease lease(shm::SegmentId id, const shm::Ticket* ticket, std::uint64_t bytes);
  Lease keep(shm::SegmentId id, const shm::Ticket* ticket);

  // Keeps a new allocation for a while, or until someone attaches to it or names it.
  void await_client(const Lease& lease);
  void note_attached(const Lease& lease);

  // For a segment that may be mapped by name, where the kernel tells us nothing of its users.
  void bar_from_pool(const Lease& lease);

  // Whether the segment would be freed if that many leases ended, of which this is one.
  bool is_kept_only_by(const Lease& lease, std::size_t lease_count);

  // Forgets the probed segments that nobody needs. The caller must free them.
  std::vector<Unused> take_unused(Probe probe);

  // It rings when a probe is due.
  Alarm& alarm() noexcept { return alarm_; }

  // Without the limit and the pool.
  Usage usage();

 private:
  struct Row {
    SegmentRecord record;
    std::uint32_t leases = 0;
    std::uint32_t names = 0;
    std::uint64_t leased_bytes = 0;
    SlabCursor carved{};
    Clock::time_point kept_until{};  // For a client on its way, or the kernels of one that died.
    bool was_found_unused = false;
    bool may_be_pooled = true;
    // While it has no lease:
    std::list<Row*>::iterator position{};  // In unleased_.
    Clock::time_point next_probe{};
    Clock::duration probe_interval{};
  };

  bool is_needed(Row& row, Clock::time_point now) TENSORD_REQUIRES(mutex_);
  Row& insert(const SegmentRecord& record) TENSORD_REQUIRES(mutex_);
  Row& find(shm::SegmentId id, const shm::Ticket* ticket) TENSORD_REQUIRES(mutex_);
  void watch(Row& row) TENSORD_REQUIRES(mutex_);

  const SegmentFiles& files_;
  Alarm alarm_;
  Mutex mutex_;
  std::unordered_map<shm::SegmentId, Row> rows_ TENSORD_GUARDED_BY(mutex_);
  std::list<Row*> unleased_ TENSORD_GUARDED_BY(mutex_);  // The latest first.
};

}  // namespace tensord::server
