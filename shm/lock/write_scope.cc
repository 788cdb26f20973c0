#include "shm/lock/write_scope.h"

#include <algorithm>

#include "core/fail.h"
#include "shm/lock/guard_state.h"

namespace tensord::shm {

// Begins it, if the run is a hold. Returns the savepoints that the calling code is inside of.
Savepoint::List WriteScope::join_transaction(const LockSet::Run& run) {
  Savepoint::List savepoints;
  if (run.entered == nullptr) {
    UndoLog(*run.segment).begin(run.segment->liveness().self());
    return savepoints;
  }
  const auto add = [&](const std::shared_ptr<Savepoint>& innermost) {
    if (!innermost) return;
    savepoints.push_back(innermost);
    std::ranges::copy(innermost->enclosing(), std::back_inserter(savepoints));
  };
  add(run.savepoint);
  // An outer guard's handle may be in use inside an inner guard's block.
  for (const std::shared_ptr<GuardState>& guard : guards_of_context()) {
    const LockSet::Run* const found = guard->is_open() ? guard->locks.find(run.first) : nullptr;
    if (found != nullptr && found->savepoint != run.savepoint) add(found->savepoint);
  }
  std::ranges::sort(savepoints);
  savepoints.erase(std::ranges::unique(savepoints).begin(), savepoints.end());
  return savepoints;
}

void WriteScope::save_views(LockSet::Run& run, std::span<const LockRequest> sorted) {
  const auto key_of = [](const LockRequest& request) { return request.target->key(); };
  const std::span<const LockRequest> requests =
      std::ranges::equal_range(sorted, run.first, {}, key_of);
  std::vector<ops::Footprint> footprints;
  for (const LockRequest& request : requests) {
    if (request.mode != Mode::kWrite || request.layout == nullptr) continue;
    std::byte* const storage = run.segment->data().data() + request.target->storage.byte_offset;
    footprints.push_back({ops::view_of(storage, *request.layout)});
  }
  const LockSet::Turn turn(run);
  Savepoint::List savepoints = join_transaction(run);
  if (run.entered != nullptr) {
    run.savepoint = std::make_shared<Savepoint>(savepoints);
    savepoints.push_back(run.savepoint);
  }
  with_context([&] { return "cannot lock " + run.target->label(); },
               [&] { Saver(*run.segment, std::move(savepoints)).save(footprints); });
}

void WriteScope::settle(Ending ending) const noexcept {
  if (locks_.is_inherited()) return;
  for (LockSet::Run& run : locks_.runs()) {
    if (run.mode == Mode::kRead) continue;
    const bool is_undone = is_transaction(run) && settle_transaction(run, ending);
    for (std::uint32_t i = 0; i < run.count; ++i) {
      const StorageLock lock = run.lock(i);
      if (ending == Ending::kInterrupted && !is_undone) {
        lock.tear();
      } else if (run.allow_torn && ending == Ending::kComplete) {
        lock.mend();
      } else if (run.allow_torn) {
        lock.cancel_mend();
      }
    }
  }
}

// Returns whether the write is undone, or will be at the release.
bool WriteScope::settle_transaction(LockSet::Run& run, Ending ending) const noexcept {
  const bool has_failed = ending != Ending::kComplete;
  if (run.entered == nullptr) {
    if (has_failed) run.lock(0).undo_at_release();
    return has_failed;
  }
  // An op has no savepoint of its own. Once begun, it fails only if the segment is truncated.
  if (is_op_) return false;
  const LockSet::Turn turn(run);
  if (has_failed) run.savepoint->restore();
  run.savepoint->close();
  return has_failed;
}

}  // namespace tensord::shm
