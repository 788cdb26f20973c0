#include "server/values/held_locks.h"

#include "core/fail.h"
#include "os/random.h"

namespace tensord::server {
namespace {

[[noreturn]] void fail_not_held() {
  fail(ErrorCode::kClosed,
       "the lock token is unknown: its locks were released, or revoked when their stream broke; "
       "lock again");
}

}  // namespace

HeldLock::HeldLock(const CallContext& call, const Request& request)
    : attachments_(call.store, call.members, call.store.new_session(call.client.principal())),
      liveness_(*call.store.liveness()) {
  std::vector<Target> targets;
  std::vector<shm::LockRequest> requests;
  const auto add = [&](const std::vector<std::string>& addresses, shm::Mode mode, bool allow_torn) {
    for (const std::string& address : std::set(addresses.begin(), addresses.end())) {
      for (Target& target : attachments_.tensors(address)) {
        if (target.lock->name == address) named_.emplace(address, target);
        requests.push_back({target.lock.get(), mode, allow_torn});
        targets.push_back(std::move(target));
      }
    }
  };
  add(request.read, shm::Mode::kRead, request.allow_torn);
  add(request.write, shm::Mode::kWrite, request.repair);
  call.running.take_locks(guard_->locks, requests, request.timeout);
  attachments_.check_intact();
  if (is_interrupted()) throw Interrupted();  // Nobody would get the token, so nothing must tear.
  guard_->open(requests);
}

HeldLock::Turn HeldLock::take_turn() {
  Turn turn(turn_, std::defer_lock);
  ++waiting_;
  while (!turn.try_lock_for(kInterruptInterval) && !is_interrupted()) {
  }
  --waiting_;
  if (released_ || revoked_) fail_not_held();
  if (!turn) throw Interrupted();
  return turn;
}

std::optional<shm::Mode> HeldLock::mode_of(const shm::Lockable& lock) const {
  const shm::LockSet::Run* const run = guard_->locks.find(lock.key());
  return run != nullptr ? std::optional(run->mode) : std::nullopt;
}

Versions HeldLock::versions() const {
  Versions versions;
  for (const auto& [name, target] : named_) versions[name] = target.storage_lock().version();
  return versions;
}

Versions HeldLock::release() {
  Versions next = versions();
  for (const auto& [name, target] : named_)
    next[name] += mode_of(*target.lock) == shm::Mode::kWrite ? 1 : 0;
  guard_->close(shm::Ending::kComplete);
  {
    const std::lock_guard lock(mutex_);
    released_ = true;
  }
  released_changed_.notify_one();
  attachments_.check_intact();
  return next;
}

bool HeldLock::await_release(std::chrono::milliseconds longest) {
  std::unique_lock lock(mutex_);
  return released_changed_.wait_for(lock, longest, [this] { return released_.load(); });
}

void HeldLock::revoke() noexcept {
  revoked_ = true;
  ++waiting_;
  const Turn turn(turn_);
  if (released_) return;
  liveness_.count_recovery();
  guard_->close(shm::Ending::kInterrupted);
}

std::string HeldLocks::add(std::shared_ptr<HeldLock> lock) {
  std::string token = format_hex(random_u64()) + format_hex(random_u64());
  const std::lock_guard guard(mutex_);
  locks_.emplace(token, std::move(lock));
  return token;
}

void HeldLocks::remove(const std::string& token) noexcept {
  const std::lock_guard guard(mutex_);
  locks_.erase(token);
}

std::shared_ptr<HeldLock> HeldLocks::find(const std::string& token) {
  const std::lock_guard guard(mutex_);
  const auto found = locks_.find(token);
  if (found == locks_.end()) fail_not_held();
  return found->second;
}

}  // namespace tensord::server
