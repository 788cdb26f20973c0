// The calls on locks and versions.
#include "core/fail.h"
#include "server/rpc/handlers.h"
#include "server/values/data_call.h"
#include "server/values/lock_survey.h"

namespace tensord::server {
namespace {

// How soon a broken stream is noticed. gRPC tells a blocking handler only when asked.
constexpr std::chrono::milliseconds kRevocationInterval{20};

constexpr std::size_t kMostListed = 1000;

// A token, which ends with the stream however that does.
class Grant {
 public:
  Grant(HeldLocks& table, const std::shared_ptr<HeldLock>& lock)
      : table_(table), lock_(*lock), token_(table.add(lock)) {}
  Grant(const Grant&) = delete;
  Grant& operator=(const Grant&) = delete;
  ~Grant() {
    lock_.revoke();
    table_.remove(token_);
  }

  const std::string& token() const noexcept { return token_; }

 private:
  HeldLocks& table_;
  HeldLock& lock_;
  std::string token_;
};

// Waits for the locks, but not once the daemon has begun to stop.
std::shared_ptr<HeldLock> take_locks(const CallContext& call, const HeldLock::Request& request) {
  struct UntilStop : Interrupter {
    explicit UntilStop(const CallContext& call) : call(call) {}
    bool should_stop() noexcept override { return call.cancelled() || call.stop.is_stopping(); }
    const CallContext& call;
  };
  const UntilStop interrupter(call);
  try {
    return std::make_shared<HeldLock>(call.store, call.principal(), request);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kTimeout && call.stop.is_stopping()) throw Interrupted();
    throw;
  }
}

}  // namespace

void handle(const CallContext& call, const v1::LockRequest& request,
            const Send<v1::LockResponse>& send) {
  if (request.read().empty() && request.write().empty()) fail_invalid("there is no name to lock");
  const StopGate::Pass pass = call.stop.admit_lock();
  const Timeout asked =
      request.has_wait_micros()
          ? Timeout(std::chrono::duration<std::uint64_t, std::micro>(request.wait_micros()))
          : kForever;
  const Timeout time_left = call.time_left();
  const auto held = take_locks(call, {{request.read().begin(), request.read().end()},
                                      {request.write().begin(), request.write().end()},
                                      request.allow_torn(),
                                      request.repair(),
                                      asked.duration() < time_left.duration() ? asked : time_left});
  const Grant grant(call.held_locks, held);
  v1::LockResponse response;
  response.set_lock_token(grant.token());
  for (const auto& [name, version] : held->versions())
    (*response.mutable_versions())[name] = version;
  send(response);
  while (!held->await_release(kRevocationInterval)) {
    if (call.cancelled()) throw Interrupted();
  }
}

void handle(const CallContext& call, const v1::UnlockRequest& request,
            v1::UnlockResponse& response) {
  const DataCall cancellable(call);
  const std::shared_ptr<HeldLock> held = call.held_locks.find(request.lock_token());
  const HeldLock::Turn turn = held->take_turn();
  for (const auto& [name, version] : held->release())
    (*response.mutable_versions())[name] = version;
}

void handle(const CallContext& call, const v1::WaitRequest& request, v1::WaitResponse& response) {
  DataCall data(call);
  const Target target = data.attachments.tensor(request.name());
  shm::StorageLock slot = target.storage_lock();
  const Deadline deadline(call.time_left());
  while (request.has_newer_than() &&
         !slot.wait(request.newer_than(), Deadline(deadline.remaining(kInterruptInterval))) &&
         !deadline.should_give_up()) {
    data.attachments.check_intact();
    data.attachments.check_current(target);
  }
  response.set_version(request.has_newer_than() || slot.is_torn()
                           ? shm::wait_for_version(*target.lock, request.newer_than(), kNoWait)
                           : slot.version());
  data.attachments.check_intact();
  if (request.has_newer_than()) data.attachments.check_current(target);
}

void handle(const CallContext& call, const v1::ListLocksRequest& request,
            v1::ListLocksResponse& response) {
  const LockSurvey survey = survey_locks(call.store, request.prefix(), kMostListed);
  for (const LockSurvey::Held& held : survey.locks) {
    v1::HeldLock& out = *response.add_locks();
    out.set_name(held.name);
    out.set_key(held.key);
    out.set_storage_count(held.storage_count);
    out.set_write(held.run.is_writer);
    out.set_holder(call.store.liveness()->describe(held.run.session));
    out.set_held_seconds(static_cast<std::uint64_t>(held.run.held_for.count()));
  }
  response.mutable_torn()->Add(survey.torn.begin(), survey.torn.end());
  response.set_truncated(survey.lock_count > survey.locks.size() ||
                         survey.torn_count > survey.torn.size());
}

}  // namespace tensord::server
