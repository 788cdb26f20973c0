#include "server/memory/reclaimer.h"

#include <unordered_set>

#include "os/crash_point.h"
#include "server/host/log.h"
#include "shm/segment.h"

namespace tensord::server {

using Probe = SegmentTable::Probe;

Reclaimer::Reclaimer(Catalog& catalog, const Snapshot& snapshot, SegmentTable& table,
                     Handover& handover, const SegmentFiles& files, GpuMemory& gpus, Budget& budget,
                     GiveUp give_up)
    : catalog_(catalog),
      table_(table),
      handover_(handover),
      files_(files),
      gpus_(gpus),
      budget_(budget),
      give_up_(std::move(give_up)) {
  gpus.adopt(snapshot.segments);
  for (const SegmentRecord& record : snapshot.segments)
    budget.charge(shm::file_bytes(record.header));
  const std::unordered_set strays(snapshot.strays.begin(), snapshot.strays.end());
  for (const shm::SegmentId id : files.list()) {
    if (table.data_bytes(id) == 0 && !strays.contains(id)) files.remove(id);
  }
}

std::jthread Reclaimer::start_janitor() {
  return table_.alarm().start([this] {
    sweep(Probe::kDue);
    empty_pool(Clock::now());
    table_.alarm().ring_by(pool_.next_expiry());
  });
}

std::optional<shm::SegmentId> Reclaimer::reserve(std::uint64_t bytes) {
  sweep(Probe::kLatest);
  for (int attempt = 0;; ++attempt) {
    if (const auto warm = pool_.take_fitting(bytes)) {
      budget_.refund(warm->bytes - bytes);
      return warm->id;
    }
    const bool is_last = attempt >= 2 && pool_.bytes() == 0;
    const std::optional<std::string> shortage = budget_.try_charge(bytes);
    if (!shortage) return std::nullopt;
    if (is_last && !give_up_(nullptr, budget_.missing_for(bytes)))
      throw Error(ErrorCode::kOutOfMemory, *shortage);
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
  const std::uint64_t bytes = shm::file_bytes(unused.record.header);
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
