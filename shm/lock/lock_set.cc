#include "shm/lock/lock_set.h"

#include <algorithm>

#include "core/fail.h"
#include "shm/lock/guard_state.h"
#include "shm/lock/lock_wait.h"

namespace tensord::shm {
namespace {

using Run = LockSet::Run;

// A call that reads more runs than this in one segment puts them all under one ScatteredRecord.
constexpr std::ptrdiff_t kMostRecords = 32;

[[noreturn, gnu::noinline]] void fail_torn(const Lockable& target) {
  fail(ErrorCode::kTorn, target.label(),
       " is torn: its writer died or was interrupted; overwrite all of it with copy_, fill_ or "
       "zero_, repair it under a write lock, or call clear_torn");
}

const LockRequest& request_for(std::span<const LockRequest> sorted, const Run& run,
                               std::uint32_t i) {
  const LockKey key{run.first.first, run.first.second + i};
  return *std::partition_point(sorted.begin(), sorted.end(),
                               [key](const LockRequest& r) { return r.target->key() < key; });
}

// Gives up the first `count` locks of a hold, and its record.
[[gnu::noinline]] void unlock(Run& hold, std::uint32_t count) noexcept {
  if (hold.mode == Mode::kWrite) {
    while (count > 0) hold.lock(--count).unlock_write();
    return;
  }
  if (hold.scattered) [[unlikely]] {
    for (std::uint32_t i = 0; i < hold.count; ++i) hold.scattered->remove(hold.first.second + i);
    hold.scattered.reset();
  } else {
    release_record(*hold.segment, hold.record);
  }
  for (std::uint32_t i = 0; i < hold.count; ++i) hold.lock(i).notify_writers();
}

// Takes a hold's locks, and returns how many it could. Short of all, it keeps none.
std::uint32_t try_lock(Run& hold, LockWait* wait) {
  const SessionId self = hold.segment->liveness().self();
  if (hold.scattered) [[unlikely]] {
    hold.record = hold.scattered->index();
    for (std::uint32_t i = 0; i < hold.count; ++i) hold.scattered->add(hold.first.second + i);
  } else if (hold.mode == Mode::kRead) {
    hold.record = claim_record(*hold.segment, self, hold.first.second, hold.count);
  }
  for (std::uint32_t i = 0; i < hold.count; ++i) {
    const StorageLock lock = hold.lock(i);
    const bool may_try =
        WaitLine::is_open(lock.cell()) ||
        (wait != nullptr && wait->may_pass({hold.first.first, hold.first.second + i}, lock));
    if (may_try &&
        (hold.mode == Mode::kWrite ? lock.try_write(self) : lock.confirm_read(hold.record)))
      continue;
    unlock(hold, i);
    return i;
  }
  hold.users = 1;
  return hold.count;
}

// The guard's run with that lock, whose hold now has one more user. Null if it has none.
Run* join(GuardState& guard, LockKey key, bool only_reads) noexcept {
  Run* const found = guard.is_open() ? guard.locks.find(key) : nullptr;
  if (found == nullptr || (only_reads && found->hold().mode != Mode::kRead)) return nullptr;
  guard.share();
  const std::atomic_ref users(found->hold().users);
  for (std::uint32_t seen = users.load(); seen != 0;) {
    if (users.compare_exchange_weak(seen, seen + 1)) return found;
  }
  return nullptr;  // Another thread has just released it.
}

bool try_enter(Run& run, const std::shared_ptr<GuardState>& guard, bool only_reads = false) {
  Run* const found = guard ? join(*guard, run.first, only_reads) : nullptr;
  if (found == nullptr) return false;
  run.entered = &found->hold();
  run.lender = found->entered != nullptr ? found->lender : guard;
  run.savepoint = found->savepoint;
  run.checks_torn = only_reads;  // Inside a guard, that was its business.
  return true;
}

[[gnu::noinline]] void enter_enclosing(Run& run, const LockRequest& request,
                                       std::span<const std::shared_ptr<GuardState>> context,
                                       const Guards& shared_for_reads) {
  if (request.within != nullptr && try_enter(run, *request.within)) return;
  for (std::size_t i = context.size(); i-- > 0;) {
    if (try_enter(run, context[i])) return;
  }
  if (run.mode != Mode::kRead) return;
  for (const std::shared_ptr<GuardState>& guard : shared_for_reads) {
    if (try_enter(run, guard, true)) return;
  }
}

[[gnu::noinline]] void drop_kept(Run& run) noexcept { run.kept.reset(); }

void let_unmap(Run& run) noexcept {
  if (run.hazard != nullptr) return run.hazard->clear();
  if (run.kept) drop_kept(run);
}

bool is_last_to_leave(Run& hold, bool is_shared) noexcept {
  return !is_shared || std::atomic_ref(hold.users).fetch_sub(1) == 1;
}

void leave(Run& hold, bool is_shared) noexcept {
  if (!is_last_to_leave(hold, is_shared)) return;
  unlock(hold, hold.count);
  let_unmap(hold);
}

bool continues(const Run& last, const Run& next) noexcept {
  return last.end() == next.first && last.segment == next.segment && last.mode == next.mode &&
         last.allow_torn == next.allow_torn && last.entered == next.entered;
}

// If it must wait and `tells`, an Interrupter learns that we sleep.
void take_turn(Run& hold, bool tells) noexcept {
  const std::atomic_ref is_in_op(hold.is_in_op);
  while (is_in_op.exchange(1) != 0) {
    if (tells) is_interrupted();
    is_in_op.wait(1);
  }
}

void end_turn(Run& hold) noexcept {
  const std::atomic_ref is_in_op(hold.is_in_op);
  is_in_op.store(0, std::memory_order_release);
  is_in_op.notify_one();
}

}  // namespace

LockSet::Turn::Turn(const Run& run) noexcept : hold_(run.entered) {
  if (hold_ != nullptr) take_turn(*hold_, true);
}

LockSet::Turn::~Turn() {
  if (hold_ != nullptr) end_turn(*hold_);
}

[[gnu::flatten]] LockSet::LockSet(std::span<LockRequest> requests, Timeout timeout)
    : is_for_op_(true) {
  runs_.swap(spare_runs());
  take(requests, timeout);
  set_in_op(true);
}

[[gnu::flatten]] LockSet::~LockSet() {
  release();
  if (!is_for_op_ || runs_.capacity() > kMostRecords) return;
  runs_.clear();
  runs_.swap(spare_runs());
}

// Of the requests for one storage the strongest comes first, and takes the lock for all of them.
[[gnu::noinline]] void LockSet::sort(std::span<LockRequest> requests) {
  std::sort(requests.begin(), requests.end(), [](const LockRequest& a, const LockRequest& b) {
    return std::pair(a.target->key(), b.mode) < std::pair(b.target->key(), a.mode);
  });
  for (std::size_t i = requests.size(); i-- > 1;) {
    LockRequest& before = requests[i - 1];
    if (before.target->key() != requests[i].target->key()) continue;
    before.allow_torn = before.allow_torn && requests[i].allow_torn;
    if (before.within == nullptr || !*before.within) before.within = requests[i].within;
  }
}

void LockSet::take(std::span<LockRequest> requests, Timeout timeout) {
  if (requests.size() > 1) sort(requests);
  if (const LockRequest* const blocker = try_take(requests, nullptr)) [[unlikely]]
    LockWait::block(*this, requests, *blocker, timeout);
}

const LockRequest* LockSet::try_take(std::span<const LockRequest> sorted, LockWait* wait) {
  runs_.clear();
  taken_ = 0;
  is_one_lock_ = false;
  generation_ = fork_generation();
  is_held_ = true;
  try {
    plan(sorted, wait != nullptr && wait->is_blocking());
    for (Run& run : runs_) {
      const std::uint32_t locked = run.entered == nullptr ? try_lock(run, wait) : run.count;
      if (locked < run.count) {
        release();
        return &request_for(sorted, run, locked);
      }
      ++taken_;
      for (std::uint32_t i = 0; run.checks_torn && !run.allow_torn && i < run.count; ++i) {
        if (run.lock(i).is_marked_torn()) fail_torn(*request_for(sorted, run, i).target);
      }
    }
    for (const LockRequest& request : sorted) {
      if (request.mode == Mode::kWrite) request.target->check_writable();
    }
  } catch (...) {
    release();
    throw;
  }
  is_one_lock_ = runs_.size() == 1 && runs_[0].count == 1 && runs_[0].entered == nullptr;
  return nullptr;
}

bool LockSet::try_take_again(const Lockable& target, StorageLock lock, Mode mode, Hazard& hazard) {
  if (!is_one_lock_ || !WaitLine::is_open(lock.cell())) [[unlikely]]
    return false;
  const Segment& segment = *target.segment;
  const SessionId self = segment.liveness().self();
  Run& run = runs_[0];
  const LockKey key = target.key();
  RecordIndex record = 0;
  if (mode == Mode::kRead) {
    record = claim_record(segment, self, key.second, 1);
  } else if (!lock.try_write(self)) [[unlikely]] {
    return false;
  }
  const bool is_usable = (mode == Mode::kRead ? lock.confirm_read(record) : target.is_writable()) &&
                         !lock.is_marked_torn();
  // Only now, since an atomic operation waits for all earlier stores.
  run.first = key;
  run.mode = mode;
  run.allow_torn = false;
  run.segment = &segment;
  run.target = &target;
  run.users = 1;
  run.record = record;
  if (!is_usable) [[unlikely]] {
    unlock(run, 1);
    return false;
  }
  run.hazard = &hazard;
  hazard.protect(target);
  generation_ = fork_generation();
  is_held_ = true;
  return true;
}

// Cuts the requests into runs, and enters the holds that are there already.
void LockSet::plan(std::span<const LockRequest> sorted, bool shares_reads) {
  std::span<const std::shared_ptr<GuardState>> context = guards_of_context();
  while (!context.empty() && !context.back()->is_open())
    context = context.first(context.size() - 1);
  const Guards shared_for_reads = shares_reads ? guards_of_thread() : Guards();
  const bool is_inside = !context.empty() || !shared_for_reads.empty();
  for (const LockRequest& request : sorted) {
    const Lockable& target = *request.target;
    if (!runs_.empty() && target.key() < runs_.back().end()) continue;
    Run& run = runs_.emplace_back(target, request.mode, request.allow_torn);
    if (is_inside || (request.within != nullptr && *request.within)) {
      enter_enclosing(run, request, context, shared_for_reads);
      if (run.entered != nullptr && run.entered->mode < run.mode) {
        fail_invalid("this code holds ", target.label(),
                     " for reading and cannot upgrade; take the write lock first");
      }
    }
    if (runs_.size() > 1 && continues(runs_[runs_.size() - 2], run)) {
      if (run.entered != nullptr) leave(*run.entered, true);  // The run before is a user too.
      runs_.pop_back();
      ++runs_.back().count;
    }
  }
  if (std::ssize(runs_) > kMostRecords) [[unlikely]]
    scatter_reads();
}

[[gnu::noinline]] void LockSet::scatter_reads() {
  const auto needs_record = [](const Run& run) {
    return run.mode == Mode::kRead && run.entered == nullptr;
  };
  for (auto first = runs_.begin(); first != runs_.end();) {
    const SegmentId id = first->first.first;
    const auto end =
        std::find_if(first, runs_.end(), [id](const Run& run) { return run.first.first != id; });
    std::shared_ptr<ScatteredRecord> record;
    if (std::count_if(first, end, needs_record) > kMostRecords) {
      record = ScatteredRecord::try_claim(first->target->segment, first->segment->liveness().self(),
                                          first->first.second);
    }
    for (; first != end; ++first) {
      if (needs_record(*first)) first->scattered = record;
    }
  }
}

// An op takes its turns in the order of the locks, and only when it has them all.
void LockSet::set_in_op(bool value) noexcept {
  const Run* previous = nullptr;
  for (const Run& run : runs_) {
    if (run.entered == nullptr || run.entered->mode == Mode::kRead || run.entered == previous)
      continue;
    if (value) {
      take_turn(*run.entered, previous == nullptr);
    } else {
      end_turn(*run.entered);
    }
    previous = run.entered;
  }
  has_turns_ = value && previous != nullptr;
}

void LockSet::keep_mapped(Hazard* hazard) {
  for (Run& run : runs_) {
    run.hazard = std::exchange(hazard, nullptr);
    if (run.hazard != nullptr) {
      run.hazard->protect(*run.target);
    } else {
      run.kept = run.target->shared_from_this();
    }
  }
}

void LockSet::release(bool is_shared) noexcept {
  if (!std::exchange(is_held_, false)) return;
  if (!is_one_lock_ || is_inherited()) [[unlikely]]
    return release_runs(is_shared);
  Run& hold = runs_[0];
  if (!is_last_to_leave(hold, is_shared)) return;
  const StorageLock lock = hold.lock(0);
  if (hold.mode == Mode::kWrite) {
    lock.unlock_write();
  } else {
    release_record(*hold.segment, hold.record);
    lock.notify_writers();
  }
  let_unmap(hold);
}

[[gnu::noinline]] void LockSet::release_runs(bool is_shared) noexcept {
  if (is_inherited()) [[unlikely]] {
    for (Run& run : runs_) let_unmap(run);
    return;
  }
  if (has_turns_) set_in_op(false);
  for (std::size_t i = runs_.size(); i-- > 0;) {
    Run& run = runs_[i];
    if (run.entered != nullptr) {
      leave(*run.entered, true);
      let_unmap(run);
    } else if (i < taken_) {
      leave(run, is_shared);
    } else {
      run.scattered.reset();
    }
  }
}

bool LockSet::is_awaited() const noexcept {
  for (const Run& run : runs_) {
    for (std::uint32_t i = 0; is_held_ && run.entered == nullptr && i < run.count; ++i) {
      if (WaitLine::has_waiter(run.lock(i)) ||
          (run.mode == Mode::kRead && run.lock(i).is_held_against(Mode::kRead)))
        return true;
    }
  }
  return false;
}

LockSet::Run* LockSet::find(LockKey key) noexcept {
  const auto run = std::partition_point(runs_.begin(), runs_.end(),
                                        [key](const Run& each) { return each.end() <= key; });
  return run != runs_.end() && run->first <= key ? &*run : nullptr;
}

std::string label_in(GuardState& guard, LockKey key) {
  Run* const found = join(guard, key, false);
  if (found == nullptr) return "another tensor";
  const auto leave_hold = [](Run* hold) { leave(*hold, true); };
  const std::unique_ptr<Run, decltype(leave_hold)> hold(&found->hold());
  return hold->target->label();
}

std::uint64_t wait_for_version(const Lockable& target, std::uint64_t newer_than, Timeout timeout) {
  const StorageLock lock = target.storage_lock();
  const Deadline deadline(timeout);
  target.check_not_replaced();
  while (true) {
    const Deadline next_look(deadline.remaining(kInterruptInterval));  // A rebinding wakes nobody.
    const bool has_changed = lock.wait(newer_than, next_look);
    target.check_not_replaced();
    const std::uint64_t version = lock.version();
    if (lock.is_marked_torn()) fail_torn(target);
    if (version > newer_than) return version;
    if (target.segment->retired() == kPurged)
      fail(ErrorCode::kConflict, "the store of ", target.label(), " was purged; open it again");
    if (!has_changed && (!next_look.expired() || deadline.should_give_up())) break;
  }
  fail(ErrorCode::kTimeout, target.label(), " is still at version ", lock.version(),
       is_interrupted() ? "" : " after " + format_duration(timeout.duration()));
}

}  // namespace tensord::shm
