#include "shm/lock/lock_set.h"

#include <algorithm>

#include "core/fail.h"
#include "shm/lock/storage_lock.h"

namespace tensord::shm {
namespace {

constinit std::atomic<Timeout> nested_lock_timeout{Timeout(std::chrono::seconds(10))};

std::string describe_holders(const Lockable& target) {
  constexpr std::size_t kMostNamed = 3;
  const std::vector<Holder> holders = StorageLock(*target.segment, target.index).holders();
  if (holders.empty()) return "its holder has just left";
  std::string text =
      holders[0].is_writer ? "it is held for writing by " : "it is held for reading by ";
  for (std::size_t i = 0; i < std::min(holders.size(), kMostNamed); ++i) {
    text += str_cat(i > 0 ? ", " : "", target.segment->liveness().describe(holders[i].session),
                    " for ", holders[i].held_for.count(), " s");
  }
  if (holders.size() > kMostNamed) text += str_cat(" and ", holders.size() - kMostNamed, " more");
  return text;
}

[[noreturn, gnu::noinline]] void fail_torn(const Lockable& target) {
  fail(ErrorCode::kTorn, target.label(),
       " is torn: a process died while writing it; overwrite all of it with copy_, fill_ or zero_, "
       "repair it under a write lock, or call clear_torn");
}

// Adds the target's slot to the end of `hold`.
bool extend(Hold& hold, const Lockable& target, LazyDeadline& deadline) noexcept {
  StorageLock lock(*target.segment, target.index);
  const bool locked = hold.mode() == Mode::kWrite ? lock.lock_write(hold.session(), deadline)
                                                  : lock.lock_read(hold.record(), deadline);
  if (locked) hold.extend();
  return locked;
}

[[noreturn, gnu::noinline]] void fail_timeout(const Lockable& target, Timeout waited) {
  fail(ErrorCode::kTimeout,
       is_interrupted() ? "interrupted" : "timed out after " + format_duration(waited.duration()),
       " waiting for the lock on ", target.label(), ": ", describe_holders(target));
}

std::string label_of_held(LockKey key) {
  std::optional<LockKey> unused;
  const auto leave = [](Hold* hold) { hold->leave(); };
  const std::unique_ptr<Hold, decltype(leave)> hold(Hold::reenter(key, unused));
  return hold ? hold->target().label() : "another tensor";
}

// extend() against the order, while the thread holds `later`.
[[gnu::noinline]] void extend_out_of_order(Hold& hold, const Lockable& target, LockKey later,
                                           Timeout timeout, LazyDeadline& deadline) {
  const Timeout bound = nested_lock_timeout.load();
  if (deadline.get().remaining() <= bound.duration()) {
    if (!extend(hold, target, deadline)) fail_timeout(target, timeout);
    return;
  }
  LazyDeadline bounded(bound);
  if (extend(hold, target, bounded)) return;
  if (is_interrupted()) fail_timeout(target, timeout);
  fail(ErrorCode::kTimeout, "waited ", format_duration(bound.duration()), " for the lock on ",
       target.label(), " while holding the lock on ", label_of_held(later),
       ", which may be a deadlock: ", describe_holders(target),
       "; take both at once with tensord.lock");
}

// Of the requests for one storage, the strongest comes first and takes the lock.
[[gnu::noinline]] void sort_for_taking(std::span<LockRequest> requests) {
  std::sort(requests.begin(), requests.end(), [](const LockRequest& a, const LockRequest& b) {
    return std::pair(a.target->key(), b.mode) < std::pair(b.target->key(), a.mode);
  });
}

}  // namespace

void set_nested_lock_timeout(Timeout timeout) noexcept { nested_lock_timeout.store(timeout); }

[[gnu::flatten]] void LockSet::take(std::span<LockRequest> requests, Timeout timeout) {
  if (requests.size() > 1) sort_for_taking(requests);
  LazyDeadline deadline(timeout);
  Hold* run = nullptr;  // The hold that we began last.
  for (const LockRequest& request : requests) {
    const Lockable& target = *request.target;
    const bool just_taken = run != nullptr && target.key() < run->end();
    if (!just_taken) {
      std::optional<LockKey> later;
      if (Hold* const held = Hold::reenter(target.key(), later)) {
        add(held);
        if (held->mode() == Mode::kRead && request.mode == Mode::kWrite) {
          fail_invalid("this thread holds ", target.label(),
                       " for reading and cannot upgrade; take the write lock first");
        }
        continue;
      }
      if (run == nullptr || run->end() != target.key() || run->mode() != request.mode) {
        run = Hold::begin(target, request.mode);
        add(run);
      }
      if (later) {
        extend_out_of_order(*run, target, *later, timeout, deadline);
      } else if (!extend(*run, target, deadline)) {
        fail_timeout(target, timeout);
      }
    }
    if (!request.allow_torn && StorageLock(*target.segment, target.index).is_marked_torn()) {
      fail_torn(target);
    }
  }
}

void LockSet::add(Hold* hold) {
  try {
    (count_ < few_.size() ? few_[count_] : rest_.emplace_back()) = hold;
  } catch (...) {
    hold->leave();
    throw;
  }
  ++count_;
}

[[gnu::flatten]] void LockSet::release() noexcept {
  while (count_ > 0) (--count_ < few_.size() ? few_[count_] : rest_[count_ - few_.size()])->leave();
  rest_.clear();
}

void begin_writing(const Lockable& target) noexcept {
  StorageLock(*target.segment, target.index).begin_writing();
}

std::uint64_t wait_for_version(const Lockable& target, std::uint64_t newer_than, Timeout timeout) {
  StorageLock lock(*target.segment, target.index);
  const Deadline deadline(timeout);
  while (lock.wait(newer_than, deadline)) {
    const std::uint64_t version = lock.version();
    if (lock.is_marked_torn()) fail_torn(target);
    if (version > newer_than) return version;
  }
  fail(ErrorCode::kTimeout, target.label(), " is still at version ", lock.version(),
       is_interrupted() ? "" : " after " + format_duration(timeout.duration()));
}

}  // namespace tensord::shm
