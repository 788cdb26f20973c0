#include "server/memory/segment_table.h"

#include "core/fail.h"
#include "server/host/log.h"
#include "server/memory/reuse_marks.h"

namespace tensord::server {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kFirstProbe = 50ms;
constexpr Clock::duration kSlowestProbe = 2s;

// An allocation probes this many of the latest segments, which is where a loop finds its last one.
constexpr std::size_t kLatestProbes = 8;

[[noreturn]] void fail_freed(shm::SegmentId id) {
  fail(ErrorCode::kNotFound, "segment ", format_hex(id), " has been freed, or the ticket is wrong");
}

// Whether a mapped segment had no tensor in it, and has lost its data.
bool take_back_idle(const SegmentFiles& files, const SegmentRecord& segment) {
  try {
    return may_be_reused(segment) &&
           free_if_idle(files.open_existing(segment.header.id).get(), segment.header);
  } catch (const Error&) {  // It is damaged, or we lack a descriptor. Keeping it is safe.
    return false;
  }
}

}  // namespace

template <typename Change>
void SegmentTable::change_keepers(const Lease& lease, const Change& change) {
  change(lease.row_->keepers);
  if (!lease.piece_) return;
  SparseSlab& slab = *lease.row_->sparse;
  Keepers& keepers = slab.find(*lease.piece_)->keepers;
  change(keepers);
  slab.set_loose(*lease.piece_, keepers.leases == 0);
}

SegmentTable::Lease::Lease(SegmentTable& table, Row& row, std::optional<std::uint32_t> piece,
                           bool is_pin)
    : table_(&table), row_(&row), piece_(piece), is_pin_(is_pin) {
  change_keepers(*this, [&](Keepers& keepers) {
    ++keepers.leases;
    keepers.pins += is_pin ? 1 : 0;
  });
  if (!piece) ++row.whole_leases;
  table.unwatch_if_leased(row);
}

SegmentTable::Lease::~Lease() {
  if (row_ == nullptr) return;
  const MutexLock lock(table_->mutex_);
  bool was_last = false;
  change_keepers(*this, [&](Keepers& keepers) {
    was_last = --keepers.leases == 0;
    keepers.pins -= is_pin_ ? 1 : 0;
  });
  if (!piece_) --row_->whole_leases;
  if (was_last) table_->watch(*row_);
}

SegmentTable::SegmentTable(const std::vector<SegmentRecord>& adopted, const SegmentFiles& files,
                           Budget& budget)
    : files_(files), budget_(budget) {
  for (const SegmentRecord& record : adopted) {
    // The catalog does not say how far a slab was carved, or whether anyone may map a segment by
    // name, so assume the worst of both.
    Row& row = insert(record, true);
    row.carved = {record.header.lock_count, record.data_bytes()};
    row.may_be_pooled = false;
    budget.charge(row.bytes);
    files.adopt(record.header.id);
  }
}

SegmentTable::Lease SegmentTable::add(const SegmentRecord& record) {
  const MutexLock lock(mutex_);
  return {*this, insert(record, false)};
}

std::uint64_t SegmentTable::cost_of_carving(shm::SegmentId slab, std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  const auto found = rows_.find(slab);
  if (found == rows_.end() || !found->second.sparse) return 0;
  Row& row = found->second;
  if (row.sparse->wants_trim()) trim(row);
  return row.sparse->cost_of(bytes).value_or(0);
}

std::optional<SegmentTable::Carved> SegmentTable::carve(shm::SegmentId slab,
                                                        const MemorySpace& space, SegmentKind kind,
                                                        bool is_sparse, std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  const auto found = rows_.find(slab);
  if (found == rows_.end()) return std::nullopt;
  Row& row = found->second;
  if (row.record.kind != kind || !space.is_where(row.record) ||
      is_sparse != (row.sparse != nullptr) || !files_.is_in_place(slab))
    return std::nullopt;
  if (!is_sparse) {
    const std::optional<Storage> storage = row.carved.advance(row.record, bytes);
    if (!storage) return std::nullopt;
    return Carved{Lease(*this, row), *storage};
  }
  if (!row.sparse->cost_of(bytes)) return std::nullopt;
  const Storage storage = row.sparse->carve(bytes);
  recharge(row);
  return Carved{Lease(*this, row, storage.lock_index), storage};
}

std::vector<Storage> SegmentTable::carve_extras(const Lease& lease,
                                                std::span<const std::uint64_t> sizes,
                                                std::uint64_t most_bytes) {
  if (!lease.piece_) return {};
  const MutexLock lock(mutex_);
  std::vector<Storage> extras = lease.row_->sparse->carve_extras(sizes, most_bytes);
  recharge(*lease.row_);
  return extras;
}

std::uint64_t SegmentTable::data_bytes(shm::SegmentId id) {
  const MutexLock lock(mutex_);
  const auto found = rows_.find(id);
  return found != rows_.end() ? found->second.record.data_bytes() : 0;
}

bool SegmentTable::is_freed(const EntryRecord& entry) {
  const MutexLock lock(mutex_);
  const Row& row = find(entry.segment, nullptr);
  return row.sparse && !row.sparse->has(entry.contents.members.at(0).storage.lock_index);
}

SegmentTable::Lease SegmentTable::lease(shm::SegmentId id, const shm::Ticket* ticket,
                                        const Contents& contents) {
  const MutexLock lock(mutex_);
  Row& row = find(id, ticket);
  row.kept_until = {};
  if (!row.sparse || contents.members.size() != 1) return {*this, row};
  const Storage& storage = contents.members[0].storage;
  if (row.sparse->learn(storage) != nullptr) return {*this, row, storage.lock_index};
  if (ticket != nullptr) fail_invalid("the storage was not allocated, or has been freed");
  return {*this, row};
}

SegmentTable::Lease SegmentTable::keep(shm::SegmentId id, const shm::Ticket* ticket) {
  const MutexLock lock(mutex_);
  return {*this, find(id, ticket)};
}

SegmentTable::Lease SegmentTable::pin(shm::SegmentId id, const shm::Ticket* ticket,
                                      bool is_limited) {
  const MutexLock lock(mutex_);
  Row& row = find(id, ticket);
  std::optional<std::uint32_t> piece;
  if (is_limited && row.sparse) piece = shm::lock_index_in(*ticket);
  if (piece && row.sparse->find(*piece) == nullptr) piece.reset();  // It is from before a restart.
  return {*this, row, piece, true};
}

void SegmentTable::check_not_removed(const Lease& lease) {
  const MutexLock lock(mutex_);
  if (is_removed(*lease.row_)) files_.fail_removed(lease.record().header.id);
}

void SegmentTable::note_put_back(shm::SegmentId id) {
  const MutexLock lock(mutex_);
  const auto found = rows_.find(id);
  if (found == rows_.end()) return;
  Row& row = found->second;
  if (row.sparse) row.sparse->reallocate();
  if (row.sparse || row.record.is_table()) recharge(row);
}

void SegmentTable::note_grown(const Lease& lease) {
  const MutexLock lock(mutex_);
  recharge(*lease.row_);
}

std::string SegmentTable::Row::describe() const {
  if (keepers.names == 0) return "no name";
  return record.is_slab() ? str_cat(keepers.names, " of the small tensors") : quote(keepers.name);
}

std::string SegmentTable::describe(shm::SegmentId id) {
  const MutexLock lock(mutex_);
  const auto found = rows_.find(id);
  return found != rows_.end() ? found->second.describe() : "no name";
}

void SegmentTable::note_named(const Lease& lease, const std::string& name, std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  change_keepers(lease, [&](Keepers& keepers) {
    ++keepers.names;
    keepers.name = name;
  });
  lease.row_->named_bytes += round_up(bytes, lease.record().alignment());
}

void SegmentTable::note_name_gone(const Lease& lease, std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  change_keepers(lease, [](Keepers& keepers) { --keepers.names; });
  lease.row_->named_bytes -= round_up(bytes, lease.record().alignment());
}

void SegmentTable::await_client(const Lease& lease, bool is_attached) {
  const MutexLock lock(mutex_);
  const Clock::time_point until = Clock::now() + kAttachTime;
  if (!is_attached) lease.row_->kept_until = until;
  if (lease.piece_) lease.row_->sparse->find(*lease.piece_)->awaited_until = until;
}

void SegmentTable::note_attached(const Lease& lease) {
  const MutexLock lock(mutex_);
  lease.row_->kept_until = {};
  lease.row_->was_found_unused = false;
}

void SegmentTable::expose(const Lease& lease) {
  const MutexLock lock(mutex_);
  if (lease.piece_ && !is_removed(*lease.row_)) lease.row_->sparse->expose(*lease.piece_);
}

void SegmentTable::note_revealed(const Lease& lease) {
  const MutexLock lock(mutex_);
  lease.row_->may_be_pooled = false;
  lease.row_->is_revealed = true;
}

bool SegmentTable::is_revealed(const Lease& lease) {
  const MutexLock lock(mutex_);
  return lease.row_->is_revealed;
}

std::optional<std::uint64_t> SegmentTable::freed_by(const Lease& lease, std::size_t lease_count) {
  const MutexLock lock(mutex_);
  const Row& row = *lease.row_;
  if (row.keepers.leases != lease_count || row.kept_until > Clock::now() ||
      files_.is_in_use(row.record.header.id))
    return std::nullopt;
  return row.bytes;
}

std::vector<SegmentTable::Unused> SegmentTable::take_unused(Probe probe) {
  std::vector<Unused> unused;
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::size_t left = probe == Probe::kLatest ? kLatestProbes : watched_.size();
  for (auto next = watched_.begin(); next != watched_.end() && left-- > 0;) {
    Row& row = **next++;
    if (probe == Probe::kDue) {
      const bool is_due = row.next_probe <= now;
      if (is_due) {
        row.probe_interval = std::min(2 * row.probe_interval, kSlowestProbe);
        row.next_probe = now + row.probe_interval;
      }
      alarm_.ring_by(std::max(row.next_probe, Clock::now() + kFirstProbe));
      if (!is_due) continue;
    }
    if (row.keepers.leases != 0 || is_needed(row, now)) {
      if (probe == Probe::kLatest) continue;
      if (row.sparse) {
        if (probe == Probe::kAll) row.sparse->give_up_extras();
        trim(row);
        if (row.keepers.leases != 0 || row.kept_until > now || !row.sparse->try_close()) continue;
      } else {
        // The interval doubles, so it is about the time since the client attached.
        const bool is_wanted = probe == Probe::kAll || row.probe_interval > shm::kReuseTime;
        if (row.keepers.leases != 0 || !is_wanted || !take_back_idle(files_, row.record)) continue;
        row.may_be_pooled = false;
      }
    }
    is_removed(row);  // That also makes it look unused.
    unused.push_back({row.record, row.bytes, row.may_be_pooled});
    watched_.erase(row.position.value());
    rows_.erase(unused.back().record.header.id);
  }
  return unused;
}

// For a segment without a lease.
bool SegmentTable::is_needed(Row& row, Clock::time_point now) {
  const SegmentRecord& record = row.record;
  if (row.kept_until > now || files_.is_in_use(record.header.id)) return true;
  // The driver counts no references to a classic handle, so it could hand the memory to someone
  // else while a dead client's kernels still write to it.
  if (!record.gpu || record.gpu->sharing != CudaSharing::kIpc ||
      std::exchange(row.was_found_unused, true))
    return false;
  row.kept_until = now + record.gpu->grace;
  return true;
}

// Whether its file is gone for good: before this daemon started, or with no descriptor kept.
bool SegmentTable::is_removed(Row& row) {
  if (files_.exists(row.record.header.id)) return false;
  if (std::exchange(row.is_logged_as_removed, true)) return true;
  log_line(LogLevel::kError, "something has removed ", files_.path_of(row.record.header.id),
           ", which held ", row.describe(), "; only processes that map it still have its values");
  if (row.sparse) {
    for (const auto& [index, piece] : row.sparse->pieces()) {
      if (piece.keepers.names != 0)
        log_line(LogLevel::kError, quote(piece.keepers.name), " is lost");
    }
  }
  return true;
}

SegmentTable::Row& SegmentTable::insert(const SegmentRecord& record, bool is_adopted) {
  Row& row = rows_.emplace(record.header.id, Row{record}).first->second;
  if (is_sparse(record)) row.sparse = std::make_unique<SparseSlab>(files_, record, is_adopted);
  row.is_adopted = is_adopted;
  row.bytes = row.sparse ? row.sparse->resident_bytes() : shm::file_bytes(record.header);
  if (record.is_table())
    row.bytes = is_adopted ? files_.resident_bytes(record.header.id).value_or(0)
                           : record.header.data_offset;
  watch(row);
  return row;
}

SegmentTable::Row& SegmentTable::find(shm::SegmentId id, const shm::Ticket* ticket) {
  const auto found = rows_.find(id);
  if (found == rows_.end()) fail_freed(id);
  Row& row = found->second;
  if (ticket == nullptr || *ticket == row.record.ticket) return row;
  if (!row.sparse || shm::slab_ticket(*ticket) != row.record.ticket ||
      !row.sparse->has(shm::lock_index_in(*ticket).value()))
    fail_freed(id);
  return row;
}

void SegmentTable::watch(Row& row) {
  const Clock::time_point soon = Clock::now() + kFirstProbe;
  row.next_probe = row.position ? std::min(row.next_probe, soon) : soon;
  row.probe_interval = kFirstProbe;
  if (row.position) watched_.erase(*row.position);
  row.position = watched_.insert(row.keepers.leases == 0 ? watched_.begin() : watched_.end(), &row);
  alarm_.ring_by(row.next_probe);
}

void SegmentTable::unwatch_if_leased(Row& row) {
  if (!row.position || row.keepers.leases == 0 || (row.sparse && row.sparse->has_loose())) return;
  watched_.erase(*row.position);
  row.position.reset();
}

void SegmentTable::trim(Row& row) {
  row.sparse->trim(row.whole_leases != 0);
  recharge(row);
  unwatch_if_leased(row);
}

void SegmentTable::recharge(Row& row) {
  const std::uint64_t before = std::exchange(
      row.bytes, row.sparse ? row.sparse->resident_bytes()
                            : files_.resident_bytes(row.record.header.id).value_or(row.bytes));
  row.bytes > before ? budget_.charge(row.bytes - before) : budget_.refund(before - row.bytes);
}

}  // namespace tensord::server
