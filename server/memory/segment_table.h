// The segments that exist, and who still needs each.
//
// A segment is needed while the daemon holds a Lease on it (for a name, a pin or a call), while its
// client is about to attach, or while any process maps it. The kernel keeps track of the last, so
// that needs nothing from clients and survives the daemon's restart. A sparse slab is also freed in
// part, so a lease there is for one piece if it can be, and a mapping counts only for what it
// holds.
#pragma once

#include <list>
#include <unordered_map>

#include "server/memory/alarm.h"
#include "server/memory/budget.h"
#include "server/memory/gpu_memory.h"
#include "server/memory/recent_mappings.h"
#include "server/memory/sparse_slab.h"
#include "server/memory/usage.h"

namespace tensord::server {

// How long memory is kept for a client that is about to attach.
inline constexpr std::chrono::seconds kAttachTime{10};

// Thread-safe. Leases must not outlive it.
class SegmentTable {
  struct Row;

 public:
  // Keeps a segment alive. Dropping one frees nothing by itself, so a daemon that stops leaves
  // every segment for the next.
  class Lease {
   public:
    Lease(Lease&& other) noexcept
        : table_(other.table_),
          row_(std::exchange(other.row_, nullptr)),
          piece_(other.piece_),
          is_pin_(other.is_pin_) {}
    Lease& operator=(Lease&&) = delete;
    ~Lease();

    const SegmentRecord& record() const noexcept { return row_->record; }

   private:
    friend class SegmentTable;
    // Under the mutex.
    Lease(SegmentTable& table, Row& row, std::optional<std::uint32_t> piece = {},
          bool is_pin = false);

    SegmentTable* table_;
    Row* row_;
    std::optional<std::uint32_t> piece_;  // None if it is for the whole segment.
    bool is_pin_;
  };

  struct Carved {
    Lease lease;
    Storage storage;
  };

  struct Unused {
    SegmentRecord record;
    std::uint64_t bytes;  // What it was charged.
    bool may_be_pooled;
  };

  // Which of the segments without a lease to ask the kernel about: those whose back-off has run
  // out, the few that lost their lease last, or all.
  enum class Probe { kDue, kLatest, kAll };

  // What a lease or a process holds.
  struct Holding {
    std::string name;
    Held state = Held::kNamed;
    std::uint64_t bytes = 0;
    std::pair<shm::SegmentId, std::uint32_t> identity{};
  };

  struct Mapper {
    std::uint32_t pid = 0;    // 0 if it is unknown.
    bool is_foreign = false;  // The pid is of another namespace.
    bool is_call = false;     // It is a call that the daemon serves.

    friend auto operator<=>(const Mapper&, const Mapper&) = default;
  };

  // Charges the adopted segments to the budget, and from then on the pages of sparse slabs.
  SegmentTable(const std::vector<SegmentRecord>& adopted, const SegmentFiles& files,
               Budget& budget);

  Lease add(const SegmentRecord& record);

  // What carve() would allocate, which the caller must first make room for.
  std::uint64_t cost_of_carving(shm::SegmentId slab, std::uint64_t bytes);

  // The next bytes and lock of a slab, which are zeros and were never handed out before. Nothing
  // if there is no such slab of that kind in that space, or no room in it.
  std::optional<Carved> carve(shm::SegmentId slab, const MemorySpace& space, SegmentKind kind,
                              bool is_sparse, std::uint64_t bytes);

  // As SparseSlab::carve_extras(), in the slab of a piece. None for any other lease.
  std::vector<Storage> carve_extras(const Lease& lease, std::span<const std::uint64_t> sizes,
                                    std::uint64_t most_bytes);

  // The size of the data area, or 0 if the segment is gone.
  std::uint64_t data_bytes(shm::SegmentId id);

  // Whether the entry's tensor has been freed from its slab.
  bool is_freed(const EntryRecord& entry);

  // These throw NotFound if the memory is gone or the ticket is wrong. Only the daemon itself may
  // go without a ticket. keep() is for the whole segment, and so is pin() unless it `is_limited` to
  // the tensor that the ticket names.
  Lease lease(shm::SegmentId id, const shm::Ticket* ticket, const Contents& contents);
  Lease keep(shm::SegmentId id, const shm::Ticket* ticket);
  Lease pin(shm::SegmentId id, const shm::Ticket* ticket, bool is_limited);

  // Throws Unavailable if the segment's file has been removed, and was not kept open.
  void check_not_removed(const Lease& lease);

  // After SegmentFiles::put_back().
  void note_put_back(shm::SegmentId id);

  // Charges a table's segment for all that its file has now.
  void note_grown(const Lease& lease);

  // Which names it holds, for the log.
  std::string describe(shm::SegmentId id);

  // `bytes` are those of the name's storages.
  void note_named(const Lease& lease, const std::string& name, std::uint64_t bytes);
  void note_name_gone(const Lease& lease, std::uint64_t bytes);

  // Keeps a new allocation for a while, or until someone attaches to it or names it. A client that
  // `is_attached` already will come for no descriptor, and is awaited only by its piece.
  void await_client(const Lease& lease, bool is_attached = false);
  void note_attached(const Lease& lease);

  // For memory that is described to a client which does not say what it holds.
  void expose(const Lease& lease);

  // For a segment that may be mapped by name, where the kernel tells us nothing of its users.
  void note_revealed(const Lease& lease);
  bool is_revealed(const Lease& lease);  // By this daemon.

  // What would be freed on the host if that many leases ended, of which this is one. Nothing if the
  // segment would stay.
  std::optional<std::uint64_t> freed_by(const Lease& lease, std::size_t lease_count);

  // Forgets the probed segments that nobody needs, which the caller must free, and trims the slabs.
  std::vector<Unused> take_unused(Probe probe);

  // It rings when a probe is due.
  Alarm& alarm() noexcept { return alarm_; }

  RecentMappings& recent_mappings() noexcept { return recent_mappings_; }

  // Of the segments only. It logs those whose files have been removed.
  Usage usage();

  Holding holding_of(const Lease& lease);
  std::vector<std::pair<Mapper, Holding>> mappers(bool with_named);

 private:
  struct Row {
    // Or it may have.
    bool has_unnamed_pieces() const {
      return sparse && (sparse->has_loose() || keepers.leases > keepers.names);
    }

    std::string describe() const;

    SegmentRecord record;
    Keepers keepers{};  // With those of its pieces.
    std::uint32_t whole_leases = 0;
    std::uint64_t bytes = 0;  // What it is charged.
    std::uint64_t named_bytes = 0;
    SlabCursor carved{};
    std::unique_ptr<SparseSlab> sparse{};
    Clock::time_point kept_until{};  // For a client on its way, or the kernels of one that died.
    bool was_found_unused = false;
    bool may_be_pooled = true;
    bool is_revealed = false;
    bool is_adopted = false;
    bool is_logged_as_removed = false;
    // While it has no lease, or a loose piece:
    std::optional<std::list<Row*>::iterator> position{};  // In watched_.
    Clock::time_point next_probe{};
    Clock::duration probe_interval{};
  };

  template <typename Change>
  static void change_keepers(const Lease& lease, const Change& change);

  bool is_needed(Row& row, Clock::time_point now) TENSORD_REQUIRES(mutex_);
  bool is_removed(Row& row) TENSORD_REQUIRES(mutex_);
  Row& insert(const SegmentRecord& record, bool is_adopted) TENSORD_REQUIRES(mutex_);
  Row& find(shm::SegmentId id, const shm::Ticket* ticket) TENSORD_REQUIRES(mutex_);
  void watch(Row& row) TENSORD_REQUIRES(mutex_);
  void unwatch_if_leased(Row& row) TENSORD_REQUIRES(mutex_);
  void trim(Row& row) TENSORD_REQUIRES(mutex_);
  void recharge(Row& row) TENSORD_REQUIRES(mutex_);

  // In segment_survey.cc.
  void add_usage(const Row& row, Usage& usage) const;
  Holding holding_of(const Row& row, std::optional<std::uint32_t> piece) const;
  void add_mappers(const Row& row, std::vector<std::pair<Mapper, Holding>>& out) const;

  const SegmentFiles& files_;
  Budget& budget_;
  Alarm alarm_;
  RecentMappings recent_mappings_{alarm_};
  Mutex mutex_;
  std::unordered_map<shm::SegmentId, Row> rows_ TENSORD_GUARDED_BY(mutex_);
  std::list<Row*> watched_
      TENSORD_GUARDED_BY(mutex_);  // Those without a lease first, latest first.
};

}  // namespace tensord::server
