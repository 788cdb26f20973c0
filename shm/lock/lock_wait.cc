#include "shm/lock/lock_wait.h"

#include <algorithm>

#include "core/fail.h"
#include "shm/lock/census.h"
#include "shm/lock/guard_state.h"

namespace tensord::shm {
namespace {

constinit std::atomic<Timeout> nested_lock_timeout{Timeout(std::chrono::seconds(10))};

std::string describe_holders(const Lockable& target) {
  constexpr std::size_t kMostNamed = 3;
  const Segment& segment = *target.segment;
  const std::vector<Census::Run> holders =
      take_census(segment.readers(), {&segment.cell(target.index), 1}, target.index,
                  segment.liveness())
          .runs;
  if (holders.empty()) return "its holder has just left";
  std::string text =
      holders[0].is_writer ? "it is held for writing by " : "it is held for reading by ";
  for (std::size_t i = 0; i < std::min(holders.size(), kMostNamed); ++i) {
    text += str_cat(i > 0 ? ", " : "", segment.liveness().describe(holders[i].session), " for ",
                    holders[i].held_for.count(), " s");
  }
  if (holders.size() > kMostNamed) text += str_cat(" and ", holders.size() - kMostNamed, " more");
  return text;
}

}  // namespace

void set_nested_lock_timeout(Timeout timeout) noexcept { nested_lock_timeout.store(timeout); }

[[gnu::noinline]] void LockWait::block(LockSet& locks, std::span<const LockRequest> sorted,
                                       const LockRequest& blocker, Timeout timeout) {
  const StorageLock lock = blocker.target->storage_lock();
  for (int spin = 0; spin < kLockSpins && WaitLine::is_open(lock.cell()); ++spin) {
    cpu_relax();
    if (lock.is_held_against(blocker.mode)) continue;
    const LockRequest* const next = locks.try_take(sorted, nullptr);
    if (next == nullptr) return;
    if (next != &blocker) break;
  }
  LockWait wait(sorted, timeout);
  wait.is_blocking_ = true;
  while (!wait.poll(locks)) {
    // Nobody can call us to the other lines, and a seat there needs its heartbeat.
    const auto longest = wait.places_.size() > 1 ? WaitLine::kLookInterval : kInterruptInterval;
    wait.place().sleep(wait.deadline_.remaining(wait.suspect_at_.remaining(longest)));
  }
}

bool LockWait::poll(LockSet& locks) {
  while (true) {
    is_last_attempt_ = deadline_.expired() || suspect_at_.expired();
    if (blocker_ != nullptr) {
      if (blocker_->mode == Mode::kWrite) blocker_->target->check_writable();
      if (is_last_attempt_ || (next_probe_.expired() && !place().is_watched_by_older())) {
        reap_dead();
        next_probe_ = Deadline(kProbeInterval / 2);
      }
      if (is_interrupted()) fail_timeout();  // With no last attempt: the caller wants no lock now.
      if (!keep_places() && !is_last_attempt_) return false;
    }
    const LockRequest* const blocker = locks.try_take(requests_, this);
    if (blocker == nullptr) return true;
    const bool is_new = !places_.contains(blocker->target->key());
    if (blocker != blocker_) wait_for(*blocker);
    if (is_new) continue;  // Its holder may be dead, or its seat abandoned.
    if (is_last_attempt_) fail_timeout();
    keep_places();
    return false;
  }
}

bool LockWait::may_pass(LockKey key, const StorageLock& lock) noexcept {
  const auto place = places_.find(key);
  // The last attempt jumps the line of a lock that nobody holds: nobody times out on a free lock.
  return (place != places_.end() && place->second.advance()) ||
         (is_last_attempt_ && !lock.is_held_against(Mode::kWrite));
}

void LockWait::wait_for(const LockRequest& blocker) {
  blocker_ = &blocker;
  next_probe_ = Deadline(kNoWait);
  give_way_at_ = Deadline(give_way_after_);
  suspect_at_ = Deadline(kForever);
  if (!is_last_attempt_) look_for_deadlock();
  const Lockable& target = *blocker.target;
  places_.try_emplace(target.key(), target.storage_lock(), blocker.mode,
                      target.segment->liveness().self());
}

void LockWait::look_for_deadlock() {
  const Lockable& target = *blocker_->target;
  const auto suspect = [this](std::string suspicion, std::string_view remedy) {
    suspect_at_ = Deadline(nested_lock_timeout.load());
    suspicion_ = std::move(suspicion);
    remedy_ = remedy;
  };
  // A sleeping thread keeps its other tasks from leaving their guards, so those count as its own.
  Guards held = is_blocking_ ? guards_of_thread() : Guards();
  if (std::any_of(held.begin(), held.end(),
                  [&](const auto& guard) { return guard->locks.find(target.key()) != nullptr; })) {
    constexpr std::string_view kRemedy =
        "wait with `async with`, or use the handle that the holder's `with` yields";
    if (thread_runs_tasks()) {
      fail_invalid("another task of this thread holds the lock on ", target.label(),
                   ", and cannot release it while this one blocks the thread; ", kRemedy);
    }
    return suspect("which an earlier job of this thread took", kRemedy);
  }
  const std::span<const std::shared_ptr<GuardState>> context = guards_of_context();
  held.insert(held.end(), context.begin(), context.end());
  for (const LockRequest& request : requests_) {
    if (request.within != nullptr && *request.within) held.push_back(*request.within);
  }
  for (const std::shared_ptr<GuardState>& guard : held) {
    if (!guard->is_open() || guard->locks.runs().empty()) continue;
    if (const LockKey last = guard->locks.runs().back().first; last > target.key()) {
      return suspect("while holding the lock on " + label_in(*guard, last),
                     "take both at once with tensord.lock");
    }
  }
}

// A dead holder may have had any number of our locks, and an attempt for each would be quadratic.
void LockWait::reap_dead() const noexcept {
  if (!blocker_->target->storage_lock().reap_dead(blocker_->mode)) return;
  for (const LockRequest& request : requests_)
    request.target->storage_lock().reap_dead(request.mode);
}

// Returns whether an attempt may get past the blocker now.
bool LockWait::keep_places() noexcept {
  const LockKey key = blocker_->target->key();
  if (places_.size() > 1 && give_way_at_.expired()) {
    std::erase_if(places_, [key](const auto& place) { return place.first != key; });
    give_way_after_ *= 2;
  }
  bool is_our_turn = false;
  for (auto& [each, place] : places_) {
    if (place.advance() && each == key) is_our_turn = true;
  }
  return is_our_turn && !blocker_->target->storage_lock().is_held_against(blocker_->mode);
}

void LockWait::fail_timeout() const {
  const Lockable& target = *blocker_->target;
  if (!is_interrupted() && !deadline_.expired() && suspect_at_.expired()) {
    fail(ErrorCode::kTimeout, "waited ", format_duration(nested_lock_timeout.load().duration()),
         " for the lock on ", target.label(), " ", suspicion_,
         ", which may be a deadlock: ", describe_holders(target), "; ", remedy_);
  }
  fail(ErrorCode::kTimeout,
       is_interrupted() ? "interrupted" : "timed out after " + format_duration(timeout_.duration()),
       " waiting for the lock on ", target.label(), ": ", describe_holders(target));
}

}  // namespace tensord::shm
