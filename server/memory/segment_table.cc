#include "server/memory/segment_table.h"

#include <algorithm>
#include <unordered_set>

#include "core/fail.h"
#include "os/crash_point.h"
#include "os/random.h"
#include "server/host/log.h"
#include "server/memory/budget.h"
#include "shm/segment.h"

namespace tensord::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kAttachTime = 10s;
constexpr auto kWarmTime = 2s;
constexpr Clock::duration kFirstProbe = 50ms;
constexpr Clock::duration kSlowestProbe = 2s;

// An allocation probes this many of the latest segments, which is where a loop finds its last one.
constexpr std::size_t kLatestProbes = 8;

}  // namespace

SegmentTable::Lease::Lease(SegmentTable& table, Row& segment, std::optional<std::uint64_t> bytes)
    : table_(&table), segment_(&segment), bytes_(bytes) {
  if (segment.leases++ == 0) table.unleased_.erase(segment.position);
  if (!bytes_) return;
  ++segment.names;
  segment.leased_bytes += round_up(*bytes_, segment.record.alignment());
}

SegmentTable::Lease::~Lease() {
  if (segment_ == nullptr) return;
  const std::lock_guard lock(table_->mutex_);
  if (bytes_) {
    --segment_->names;
    segment_->leased_bytes -= round_up(*bytes_, segment_->record.alignment());
  }
  if (--segment_->leases == 0) table_->watch(*segment_);
}

SegmentTable::SegmentTable(Catalog& catalog, const Snapshot& snapshot, const SegmentFiles& files,
                           GpuMemory& gpus, std::uint64_t limit_bytes)
    : catalog_(catalog), files_(files), gpus_(gpus), limit_bytes_(limit_bytes) {
  gpus.adopt(snapshot.segments);
  for (const SegmentRecord& record : snapshot.segments) {
    Row& segment = insert(record);
    used_bytes_ += shm::file_bytes(record.header);
    // How far a slab was carved is not stored, so none of it is handed out again.
    segment.carved_locks = record.header.lock_count;
    segment.carved_bytes = record.data_bytes();
    segment.may_be_pooled = false;  // Nor is whether its name was.
  }
  const std::unordered_set strays(snapshot.strays.begin(), snapshot.strays.end());
  for (const shm::SegmentId id : files.list()) {
    if (!segments_.contains(id) && !strays.contains(id)) files.remove(id);
  }
}

std::jthread SegmentTable::start_janitor() {
  {
    const std::lock_guard lock(mutex_);
    for (auto& [id, segment] : segments_) {
      if (segment.names > 0) continue;
      segment.had_a_name = segment.record.kind == SegmentKind::kNamedSlab || files_.is_retired(id);
    }
  }
  return std::jthread([this](const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!stop.stop_requested()) {
      const Clock::time_point due = janitor_due_;
      if (janitor_wake_.wait_until(lock, stop, due, [&] { return janitor_due_ < due; }) ||
          stop.stop_requested())
        continue;
      lock.unlock();
      sweep(Probe::kDue);
      empty_pool(Clock::now());
      lock.lock();
      janitor_due_ = pool_.empty() ? Clock::time_point::max() : pool_.front().expiry;
      for (const Row* segment : unleased_)
        janitor_due_ = std::min(janitor_due_, segment->next_probe);
      janitor_due_ = std::max(janitor_due_, Clock::now() + kFirstProbe);
    }
  });
}

SegmentTable::Created SegmentTable::create(const MemorySpace& space, SegmentKind kind,
                                           std::uint32_t lock_count, std::uint64_t data_bytes) {
  SegmentRecord record{
      kind,
      {random_u64(), random_u64()},
      shm::make_header(random_u64() | 1, lock_count, space.gpu != nullptr ? 0 : data_bytes)};
  const std::uint64_t bytes = shm::file_bytes(record.header);
  const std::optional<shm::SegmentId> warm = reserve(bytes);
  try {
    // The file comes before its row: a crash between them leaves an orphan, which is removed.
    warm ? files_.recycle(*warm, record.header) : files_.create(record.header);
    if (space.gpu != nullptr) record.gpu = allocate_on_gpu(record.header.id, space, data_bytes);
    crash_point("a segment is allocated");
    catalog_.add_segment(record);
    crash_point("a segment is recorded");
  } catch (...) {
    if (record.gpu) gpus_.free(record.header.id);
    if (warm) files_.remove(*warm);
    files_.remove(record.header.id);
    const std::lock_guard lock(mutex_);
    used_bytes_ -= bytes;
    throw;
  }
  const std::lock_guard lock(mutex_);
  return {Lease(*this, insert(record), 0), !warm || record.gpu};
}

GpuBuffer SegmentTable::allocate_on_gpu(shm::SegmentId id, const MemorySpace& space,
                                        std::uint64_t bytes) {
  for (int attempt = 0;; ++attempt) {
    try {
      return gpus_.allocate(id, space, bytes);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory || attempt == 2) throw;
    }
    if (attempt == 1) std::this_thread::sleep_for(gpus_.grace());  // See is_needed().
    sweep(Probe::kAll);
  }
}

// Charges the bytes to the budget. Returns a warm segment to reuse, if one is about that large.
std::optional<shm::SegmentId> SegmentTable::reserve(std::uint64_t bytes) {
  sweep(Probe::kLatest);
  for (int attempt = 0;; ++attempt) {
    std::unique_lock lock(mutex_);
    const auto warm = std::find_if(pool_.begin(), pool_.end(), [bytes](const Warm& candidate) {
      return candidate.bytes >= bytes && candidate.bytes <= bytes + bytes / 8;
    });
    if (warm != pool_.end()) {
      const shm::SegmentId id = warm->id;
      pooled_bytes_ -= warm->bytes;
      used_bytes_ += bytes;
      pool_.erase(warm);
      return id;
    }
    const std::uint64_t free = limit_bytes_ - std::min(limit_bytes_, used_bytes_ + pooled_bytes_);
    const std::uint64_t room = tmpfs_room();
    if (bytes <= std::min(free, room)) {
      used_bytes_ += bytes;
      return std::nullopt;
    }
    if (attempt >= 2 && pool_.empty()) {
      if (bytes > free) {
        fail(ErrorCode::kOutOfMemory, "it needs ", format_bytes(bytes), " but ", format_bytes(free),
             " of ", format_bytes(limit_bytes_),
             " is free; delete tensors or raise --memory-limit");
      }
      fail(ErrorCode::kOutOfMemory, "it needs ", format_bytes(bytes), " but ", format_bytes(room),
           " is free in ", kShmFolder, "; delete tensors or enlarge it (Docker: --shm-size)");
    }
    lock.unlock();
    attempt == 0 ? sweep(Probe::kAll) : empty_pool(Clock::time_point::max());
  }
}

std::optional<SegmentTable::Carved> SegmentTable::carve(shm::SegmentId slab,
                                                        const MemorySpace& space, SegmentKind kind,
                                                        std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = segments_.find(slab);
  if (found == segments_.end()) return std::nullopt;
  Row& segment = found->second;
  const SegmentRecord& record = segment.record;
  if (record.kind != kind || !space.is_where(record) ||
      segment.carved_locks == record.header.lock_count ||
      bytes > record.data_bytes() - segment.carved_bytes) {
    return std::nullopt;
  }
  const Storage storage{segment.carved_locks++, segment.carved_bytes, bytes};
  segment.carved_bytes += round_up(bytes, record.alignment());
  return Carved{Lease(*this, segment, bytes), storage};
}

std::uint64_t SegmentTable::data_bytes(shm::SegmentId id) {
  const std::lock_guard lock(mutex_);
  const auto found = segments_.find(id);
  return found != segments_.end() ? found->second.record.data_bytes() : 0;
}

SegmentTable::Lease SegmentTable::lease(shm::SegmentId id, const shm::Ticket* ticket,
                                        std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  Row& segment = find(id, ticket);
  segment.kept_until = {};
  return {*this, segment, bytes};
}

SegmentTable::Lease SegmentTable::keep(shm::SegmentId id, const shm::Ticket* ticket) {
  const std::lock_guard lock(mutex_);
  return {*this, find(id, ticket), std::nullopt};
}

SegmentTable::Opened SegmentTable::open_for_client(shm::SegmentId id, const shm::Ticket& ticket) {
  std::unique_lock handover(handover_mutex_);
  // Under the mutex, so that no sweep can find the segment unused once we have found it.
  const std::lock_guard lock(mutex_);
  Row& segment = find(id, &ticket);
  Opened opened{std::move(handover), files_.open_for_client(id), gpus_.descriptor(segment.record)};
  segment.kept_until = {};
  segment.was_found_unused = false;
  return opened;
}

void SegmentTable::await_client(const Lease& lease) {
  const std::lock_guard lock(mutex_);
  lease.segment_->kept_until = Clock::now() + kAttachTime;
}

void SegmentTable::bar_from_pool(const Lease& lease) {
  const std::lock_guard lock(mutex_);
  lease.segment_->may_be_pooled = false;
}

void SegmentTable::retire(const Lease& lease, std::uint32_t lock_index) {
  files_.retire(lease.record(), lock_index);
  const std::lock_guard lock(mutex_);
  lease.segment_->had_a_name = true;
}

Usage SegmentTable::usage() {
  sweep(Probe::kAll);
  const std::lock_guard lock(mutex_);
  Usage usage{limit_bytes_, used_bytes_, 0, 0, pooled_bytes_, segments_.size()};
  for (const auto& [id, segment] : segments_) {
    if (segment.names == 0) {
      usage.unnamed_bytes += shm::file_bytes(segment.record.header);
      if (segment.had_a_name) usage.deleted_bytes += shm::file_bytes(segment.record.header);
    } else if (segment.record.kind == SegmentKind::kNamedSlab && !segment.record.gpu) {
      usage.stranded_bytes +=
          segment.carved_bytes - std::min(segment.carved_bytes, segment.leased_bytes);
    }
  }
  return usage;
}

void SegmentTable::sweep(Probe probe) {
  if (probe == Probe::kAll) const std::lock_guard none_in_flight(handover_mutex_);
  const std::lock_guard removal(removal_mutex_);
  std::vector<shm::SegmentId> doomed;
  std::vector<shm::SegmentId> doomed_on_gpus;
  std::unique_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::size_t left = probe == Probe::kLatest ? kLatestProbes : unleased_.size();
  for (auto next = unleased_.begin(); next != unleased_.end() && left-- > 0;) {
    Row& segment = **next++;
    const shm::SegmentId id = segment.record.header.id;
    if (probe == Probe::kDue) {
      if (segment.next_probe > now) continue;
      segment.probe_interval = std::min(2 * segment.probe_interval, kSlowestProbe);
      segment.next_probe = now + segment.probe_interval;
    }
    if (is_needed(segment, now)) continue;
    if (segment.record.gpu) doomed_on_gpus.push_back(id);
    try {
      catalog_.remove_segment(id);
    } catch (const Error& error) {
      // Freeing the memory may be what the catalog needs. The next daemon drops the stale row.
      log_line(LogLevel::kWarning, "while freeing segment ", format_hex(id), ": ", error.what());
    }
    crash_point("a segment is forgotten");
    const std::uint64_t bytes = shm::file_bytes(segment.record.header);
    used_bytes_ -= bytes;
    if (bytes >= kHugePageBytes && segment.may_be_pooled && !segment.record.is_slab() &&
        !files_.damage(id)) {
      pool_.push_back({id, bytes, now + kWarmTime});
      pooled_bytes_ += bytes;
      wake_janitor_by(now + kWarmTime);
    } else {
      doomed.push_back(id);
    }
    unleased_.erase(segment.position);
    segments_.erase(id);
  }
  lock.unlock();
  for (const shm::SegmentId id : doomed) files_.remove(id);
  for (const shm::SegmentId id : doomed_on_gpus) gpus_.free(id);
}

// For a segment without a lease.
bool SegmentTable::is_needed(Row& segment, Clock::time_point now) {
  const SegmentRecord& record = segment.record;
  if (segment.kept_until > now || files_.is_in_use(record.header.id)) return true;
  // The driver counts no references to a classic handle, so it could hand the memory to someone
  // else while a dead client's kernels still write to it.
  if (!record.gpu || record.gpu->sharing != CudaSharing::kIpc ||
      std::exchange(segment.was_found_unused, true))
    return false;
  segment.kept_until = now + record.gpu->grace;
  return true;
}

void SegmentTable::empty_pool(Clock::time_point expired_by) {
  const std::lock_guard removal(removal_mutex_);
  std::unique_lock lock(mutex_);
  while (!pool_.empty() && pool_.front().expiry <= expired_by) {
    const Warm warm = pool_.front();
    pool_.pop_front();
    lock.unlock();
    files_.remove(warm.id);
    lock.lock();
    pooled_bytes_ -= warm.bytes;
  }
}

SegmentTable::Row& SegmentTable::insert(const SegmentRecord& record) {
  Row& segment = segments_.emplace(record.header.id, Row{record}).first->second;
  watch(segment);
  return segment;
}

SegmentTable::Row& SegmentTable::find(shm::SegmentId id, const shm::Ticket* ticket) {
  const auto found = segments_.find(id);
  if (found == segments_.end() || (ticket != nullptr && *ticket != found->second.record.ticket)) {
    fail(ErrorCode::kNotFound, "segment ", format_hex(id),
         " has been freed, or the ticket is wrong");
  }
  return found->second;
}

void SegmentTable::watch(Row& segment) {
  segment.position = unleased_.insert(unleased_.begin(), &segment);
  segment.probe_interval = kFirstProbe;
  segment.next_probe = Clock::now() + kFirstProbe;
  wake_janitor_by(segment.next_probe);
}

void SegmentTable::wake_janitor_by(Clock::time_point time) {
  if (time >= janitor_due_) return;
  janitor_due_ = time;
  janitor_wake_.notify_one();
}

}  // namespace tensord::server
