#include "server/memory/reclaimer.h"

#include <algorithm>
#include <unordered_set>

#include "core/fail.h"
#include "os/crash_point.h"
#include "server/host/log.h"
#include "shm/segment.h"

namespace tensord::server {

namespace {

bool is_worth_pooling(const SegmentRecord& record) {
  return !record.is_slab() && !record.is_table() &&
         shm::file_bytes(record.header) >= kHugePageBytes;
}

// When to look at the machine's memory again: before a quick program could have taken the slack.
Clock::duration time_to_use_up(std::int64_t slack_bytes) {
  constexpr std::int64_t kBytesPerMillisecond = 8 << 20;
  return std::chrono::milliseconds(
      std::clamp<std::int64_t>(slack_bytes / kBytesPerMillisecond, 100, 2000));
}

}  // namespace

using Probe = SegmentTable::Probe;

DescriptionCharge::~DescriptionCharge() {
  if (bytes_ == 0) return;
  owner_->budget_.refund(bytes_);
  owner_->description_bytes_ -= bytes_;
  owner_->heap_.note_garbage(bytes_);
}

Reclaimer::Reclaimer(Catalog& catalog, const Snapshot& snapshot, SegmentTable& table,
                     Handover& handover, const SegmentFiles& files, GpuMemory& gpus, Budget& budget,
                     GiveUp give_up, Explain explain)
    : catalog_(catalog),
      table_(table),
      handover_(handover),
      files_(files),
      gpus_(gpus),
      budget_(budget),
      give_up_(std::move(give_up)),
      explain_(std::move(explain)),
      heap_(table.alarm()) {
  gpus.adopt(snapshot.segments);
  const std::unordered_set strays(snapshot.strays.begin(), snapshot.strays.end());
  for (const shm::SegmentId id : files.list()) {
    if (table.data_bytes(id) == 0 && !strays.contains(id)) files.remove(id);
  }
}

std::jthread Reclaimer::start_janitor() {
  return table_.alarm().start([this] {
    sweep(Probe::kDue);
    discard_expired();
    yield_to_pressure(0);
    heap_.trim_if_due();
    table_.alarm().ring_by(pool_.next_expiry());
  });
}

std::optional<shm::SegmentId> Reclaimer::reserve(std::uint64_t bytes) {
  sweep(Probe::kLatest);
  const std::optional<shm::SegmentId> warm = make_room(bytes, true);
  if (!warm && bytes >= kHugePageBytes) yield_to_pressure(bytes);
  return warm;
}

void Reclaimer::charge(std::uint64_t bytes) {
  if (bytes != 0) make_room(bytes, false);
  if (bytes >= kHugePageBytes) yield_to_pressure(bytes);
}

void Reclaimer::raise(DescriptionCharge& charge, std::uint64_t bytes, IfFull if_full) {
  if (bytes <= charge.bytes_) return;
  const std::uint64_t more = bytes - charge.bytes_;
  heap_.note_garbage(more);  // Of the request that brought it.
  if (if_full == IfFull::kOverdraw) {
    budget_.charge(more);
  } else {
    make_room(more, false);
  }
  description_bytes_ += more;
  charge.owner_ = this;
  charge.bytes_ = bytes;
}

std::optional<shm::SegmentId> Reclaimer::make_room(std::uint64_t bytes, bool may_recycle) {
  bool is_last = false;
  for (int attempt = 0;; ++attempt) {
    if (const auto warm = may_recycle ? take_warm(bytes) : std::nullopt) return warm;
    const std::optional<Budget::Shortage> shortage = budget_.try_charge(bytes);
    if (!shortage) return std::nullopt;
    if (is_last && !give_up_(nullptr, budget_.missing_for(bytes))) {
      sweep(Probe::kAll);  // Another thread may have let go of enough since the last one.
      if (pool_.bytes() == 0 && budget_.missing_for(bytes) != 0)
        fail(ErrorCode::kOutOfMemory, shortage->text, "; ", explain_(shortage->is_of_tmpfs));
    }
    if (attempt == 0 || is_last) {
      sweep(Probe::kAll);
      is_last = false;
    } else {
      is_last = discard_least_wanted() == 0;
    }
  }
}

// A file from the pool, whose charge has been changed to that many bytes.
std::optional<shm::SegmentId> Reclaimer::take_warm(std::uint64_t bytes) {
  if (bytes < kHugePageBytes) return std::nullopt;
  const MutexLock removal(removal_mutex_);
  const std::optional<WarmPool::File> warm = pool_.take_fitting(bytes);
  if (!warm) return std::nullopt;
  if (warm->bytes >= bytes) {
    budget_.refund(warm->bytes - bytes);
  } else if (budget_.try_charge(bytes - warm->bytes)) {  // It has no room to grow.
    discard(*warm);
    return std::nullopt;
  }
  return warm->id;
}

bool Reclaimer::make_room_on(const cuda::Gpu& gpu, std::uint64_t bytes) {
  for (const GpuUsage& usage : gpus_.usage()) {
    if (usage.properties.uuid != gpu.properties().uuid) continue;
    // Within the budget, it is the driver that has refused, and it does not say what it lacks.
    const std::uint64_t needed = usage.used_bytes + bytes;
    return give_up_(&gpu, needed > usage.limit_bytes ? needed - usage.limit_bytes : bytes);
  }
  return false;
}

void Reclaimer::sweep(Probe probe) {
  if (probe != Probe::kLatest) handover_.settle();
  if (probe == Probe::kDue) table_.recent_mappings().forget_idle();
  const MutexLock removal(removal_mutex_);
  for (const SegmentTable::Unused& unused : table_.take_unused(probe)) free(unused);
}

void Reclaimer::note_rebound(const std::string& name, const SegmentRecord* next) {
  if (next != nullptr && is_worth_pooling(*next)) {
    pool_.allow_spare(name, shm::file_bytes(next->header), Clock::now());
    table_.alarm().ring_by(Clock::now() + WarmPool::kBriefTime);
  } else if (pool_.disallow_spare(name)) {
    table_.alarm().ring_by({});
  }
}

bool Reclaimer::empty_pool() {
  bool had_files = false;
  while (discard_least_wanted() != 0) had_files = true;
  return had_files;
}

Usage Reclaimer::usage() {
  sweep(Probe::kAll);
  const MutexLock removal(removal_mutex_);
  Usage usage = table_.usage();
  usage.limit_bytes = budget_.limit_bytes();
  usage.pooled_bytes = pool_.bytes();
  usage.description_bytes = description_bytes_;
  return usage;
}

void Reclaimer::free(const SegmentTable::Unused& unused) {
  const shm::SegmentId id = unused.record.header.id;
  table_.recent_mappings().forget(id);
  try {
    catalog_.remove_segment(id);
  } catch (const Error& error) {
    // Freeing the memory may be what the catalog needs. The next daemon drops the stale row.
    log_line(LogLevel::kWarning, "while freeing segment ", format_hex(id), ": ", error.what());
  }
  crash_point("a segment is forgotten");
  if (unused.may_be_pooled && is_worth_pooling(unused.record) && !files_.damage(id)) {
    pool_.add({id, unused.bytes}, Clock::now());
    table_.alarm().ring_by(Clock::now() + WarmPool::kBriefTime);
  } else {
    discard({id, unused.bytes});
  }
  if (unused.record.gpu) gpus_.free(id);
}

void Reclaimer::discard(const WarmPool::File& file) {
  files_.remove(file.id);
  budget_.refund(file.bytes);
}

// Returns its size, or 0 if the pool is empty.
std::uint64_t Reclaimer::discard_least_wanted() {
  const MutexLock removal(removal_mutex_);
  const std::optional<WarmPool::File> file = pool_.take_least_wanted();
  if (!file) return 0;
  discard(*file);
  return file->bytes;
}

void Reclaimer::discard_expired() {
  const MutexLock removal(removal_mutex_);
  while (const auto file = pool_.take_expired(Clock::now())) discard(*file);
}

// Other programs cannot ask for the spares' memory, and the kernel cannot take it. So it goes back
// before they run short, counting what we are about to allocate.
void Reclaimer::yield_to_pressure(std::uint64_t coming_bytes) {
  if (!pool_.has_spares()) return;
  std::int64_t slack = read_slack() - static_cast<std::int64_t>(coming_bytes);
  while (slack < 0) {
    const std::uint64_t freed = discard_least_wanted();
    if (freed == 0) return;
    slack += static_cast<std::int64_t>(freed);
  }
  table_.alarm().ring_by(Clock::now() + time_to_use_up(slack));
}

}  // namespace tensord::server
