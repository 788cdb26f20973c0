#include "server/memory/segment_table.h"

#include "core/fail.h"
#include "shm/segment.h"

namespace tensord::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kAttachTime = 10s;
constexpr Clock::duration kFirstProbe = 50ms;
constexpr Clock::duration kSlowestProbe = 2s;

// An allocation probes this many of the latest segments, which is where a loop finds its last one.
constexpr std::size_t kLatestProbes = 8;

}  // namespace

SegmentTable::Lease::Lease(SegmentTable& table, Row& row, std::optional<std::uint64_t> bytes)
    : table_(&table), row_(&row), bytes_(bytes) {
  if (row.leases++ == 0) table.unleased_.erase(row.position);
  if (!bytes_) return;
  ++row.names;
  row.leased_bytes += round_up(*bytes_, row.record.alignment());
}

SegmentTable::Lease::~Lease() {
  if (row_ == nullptr) return;
  const MutexLock lock(table_->mutex_);
  if (bytes_) {
    --row_->names;
    row_->leased_bytes -= round_up(*bytes_, row_->record.alignment());
  }
  if (--row_->leases == 0) table_->watch(*row_);
}

SegmentTable::SegmentTable(const std::vector<SegmentRecord>& adopted, const SegmentFiles& files)
    : files_(files) {
  for (const SegmentRecord& record : adopted) {
    // The catalog does not say how far a slab was carved, or whether anyone may map a segment by
    // name, so assume the worst of both.
    Row& row = insert(record);
    row.carved = {record.header.lock_count, record.data_bytes()};
    row.may_be_pooled = false;
  }
}

SegmentTable::Lease SegmentTable::add(const SegmentRecord& record) {
  const MutexLock lock(mutex_);
  return {*this, insert(record), 0};
}

std::optional<SegmentTable::Carved> SegmentTable::carve(shm::SegmentId slab,
                                                        const MemorySpace& space, SegmentKind kind,
                                                        std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  const auto found = rows_.find(slab);
  if (found == rows_.end()) return std::nullopt;
  Row& row = found->second;
  if (row.record.kind != kind || !space.is_where(row.record)) return std::nullopt;
  const std::optional<Storage> storage = row.carved.advance(row.record, bytes);
  if (!storage) return std::nullopt;
  return Carved{Lease(*this, row, bytes), *storage};
}

std::uint64_t SegmentTable::data_bytes(shm::SegmentId id) {
  const MutexLock lock(mutex_);
  const auto found = rows_.find(id);
  return found != rows_.end() ? found->second.record.data_bytes() : 0;
}

SegmentTable::Lease SegmentTable::lease(shm::SegmentId id, const shm::Ticket* ticket,
                                        std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  Row& row = find(id, ticket);
  row.kept_until = {};
  return {*this, row, bytes};
}

SegmentTable::Lease SegmentTable::keep(shm::SegmentId id, const shm::Ticket* ticket) {
  const MutexLock lock(mutex_);
  return {*this, find(id, ticket), std::nullopt};
}

void SegmentTable::await_client(const Lease& lease) {
  const MutexLock lock(mutex_);
  lease.row_->kept_until = Clock::now() + kAttachTime;
}

void SegmentTable::note_attached(const Lease& lease) {
  const MutexLock lock(mutex_);
  lease.row_->kept_until = {};
  lease.row_->was_found_unused = false;
}

void SegmentTable::bar_from_pool(const Lease& lease) {
  const MutexLock lock(mutex_);
  lease.row_->may_be_pooled = false;
}

bool SegmentTable::is_kept_only_by(const Lease& lease, std::size_t lease_count) {
  const MutexLock lock(mutex_);
  const Row& row = *lease.row_;
  return row.leases == lease_count && row.kept_until <= Clock::now() &&
         !files_.is_in_use(row.record.header.id);
}

std::vector<SegmentTable::Unused> SegmentTable::take_unused(Probe probe) {
  std::vector<Unused> unused;
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::size_t left = probe == Probe::kLatest ? kLatestProbes : unleased_.size();
  for (auto next = unleased_.begin(); next != unleased_.end() && left-- > 0;) {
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
    if (is_needed(row, now)) continue;
    unused.push_back({row.record, row.may_be_pooled});
    unleased_.erase(row.position);
    rows_.erase(unused.back().record.header.id);
  }
  return unused;
}

Usage SegmentTable::usage() {
  const MutexLock lock(mutex_);
  Usage usage{.segment_count = rows_.size()};
  for (const auto& [id, row] : rows_) {
    const std::uint64_t bytes = shm::file_bytes(row.record.header);
    const bool is_named_slab = row.record.kind == SegmentKind::kNamedSlab;
    usage.used_bytes += bytes;
    if (row.names == 0) {
      usage.unnamed_bytes += bytes;
      if (is_named_slab || files_.is_retired(id)) usage.deleted_bytes += bytes;
    } else if (is_named_slab && !row.record.gpu) {
      usage.stranded_bytes += row.carved.bytes - std::min(row.carved.bytes, row.leased_bytes);
    }
  }
  return usage;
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

SegmentTable::Row& SegmentTable::insert(const SegmentRecord& record) {
  Row& row = rows_.emplace(record.header.id, Row{record}).first->second;
  watch(row);
  return row;
}

SegmentTable::Row& SegmentTable::find(shm::SegmentId id, const shm::Ticket* ticket) {
  const auto found = rows_.find(id);
  if (found == rows_.end() || (ticket != nullptr && *ticket != found->second.record.ticket))
    fail(ErrorCode::kNotFound, "segment ", format_hex(id),
         " has been freed, or the ticket is wrong");
  return found->second;
}

void SegmentTable::watch(Row& row) {
  row.position = unleased_.insert(unleased_.begin(), &row);
  row.probe_interval = kFirstProbe;
  row.next_probe = Clock::now() + kFirstProbe;
  alarm_.ring_by(row.next_probe);
}

}  // namespace tensord::server
