#include "server/memory/reclaimer.h"

#include <unordered_set>

#include "core/fail.h"
#include "os/crash_point.h"
#include "server/host/log.h"
#include "shm/segment.h"

namespace tensord::server {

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
    empty_pool(Clock::now());
    heap_.trim_if_due();
    table_.alarm().ring_by(pool_.next_expiry());
  });
}

std::optional<shm::SegmentId> Reclaimer::reserve(std::uint64_t bytes) {
  sweep(Probe::kLatest);
  return make_room(bytes, true);
}

void Reclaimer::charge(std::uint64_t bytes) {
  if (bytes != 0) make_room(bytes, false);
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
  for (int attempt = 0;; ++attempt) {
    if (const auto warm = may_recycle ? pool_.take_fitting(bytes) : std::nullopt) {
      budget_.refund(warm->bytes - bytes);
      return warm->id;
    }
    const bool is_last = attempt >= 2 && pool_.bytes() == 0;
    const std::optional<Budget::Shortage> shortage = budget_.try_charge(bytes);
    if (!shortage) return std::nullopt;
    if (is_last && !give_up_(nullptr, budget_.missing_for(bytes)))
      fail(ErrorCode::kOutOfMemory, shortage->text, "; ", explain_(shortage->is_of_tmpfs));
    if (attempt == 0 || is_last) {
      sweep(Probe::kAll);
    } else {
      empty_pool(Clock::time_point::max());
    }
  }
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
  if (probe == Probe::kAll) handover_.await_sent();
  const MutexLock removal(removal_mutex_);
  for (const SegmentTable::Unused& unused : table_.take_unused(probe)) free(unused);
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
  try {
    catalog_.remove_segment(id);
  } catch (const Error& error) {
    // Freeing the memory may be what the catalog needs. The next daemon drops the stale row.
    log_line(LogLevel::kWarning, "while freeing segment ", format_hex(id), ": ", error.what());
  }
  crash_point("a segment is forgotten");
  const std::uint64_t bytes = unused.bytes;
  if (bytes >= kHugePageBytes && unused.may_be_pooled && !unused.record.is_slab() &&
      !files_.damage(id)) {
    pool_.add({id, bytes});
    table_.alarm().ring_by(pool_.next_expiry());
  } else {
    files_.remove(id);
    budget_.refund(bytes);
  }
  if (unused.record.gpu) gpus_.free(id);
}

void Reclaimer::empty_pool(Clock::time_point expired_by) {
  const MutexLock removal(removal_mutex_);
  while (const auto warm = pool_.take_expired(expired_by)) {
    files_.remove(warm->id);
    budget_.refund(warm->bytes);
  }
}

}  // namespace tensord::server
