#include "server/values/lock_calls.h"

#include "core/fail.h"
#include "server/values/data_call.h"

namespace tensord::server {
namespace {

// How soon a broken stream is noticed. Nothing wakes a call for that, so it must ask.
constexpr std::chrono::milliseconds kRevocationInterval{20};

// A token, which ends with the stream however that does.
class Token {
 public:
  Token(HeldLocks& table, const std::shared_ptr<HeldLock>& lock)
      : table_(table), lock_(*lock), text_(table.add(lock)) {}
  Token(const Token&) = delete;
  Token& operator=(const Token&) = delete;
  ~Token() {
    lock_.revoke();
    table_.remove(text_);
  }

  const std::string& text() const noexcept { return text_; }

 private:
  HeldLocks& table_;
  HeldLock& lock_;
  std::string text_;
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
    return std::make_shared<HeldLock>(call, request);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kTimeout && call.stop.is_stopping()) throw Interrupted();
    throw;
  }
}

}  // namespace

void hold_locks(const CallContext& call, HeldLock::Request request,
                const std::function<void(const std::string&, const HeldLock&)>& grant) {
  if (request.read.empty() && request.write.empty()) fail_invalid("there is no name to lock");
  const StopGate::Pass pass = call.stop.admit_lock();
  if (const Timeout time_left = call.client.time_left();
      time_left.duration() < request.timeout.duration())
    request.timeout = time_left;
  const std::shared_ptr<HeldLock> held = take_locks(call, request);
  const Token token(call.held_locks, held);
  grant(token.text(), *held);
  while (!held->await_release(kRevocationInterval)) {
    if (call.cancelled()) throw Interrupted();
  }
}

Versions unlock(const CallContext& call, const std::string& token) {
  const DataCall cancellable(call);
  const std::shared_ptr<HeldLock> held = call.held_locks.find(token);
  const HeldLock::Turn turn = held->take_turn();
  return held->release();
}

std::uint64_t await_version(const CallContext& call, const std::string& address,
                            std::optional<std::uint64_t> newer_than) {
  DataCall data(call);
  const Target target = data.attachments.tensor(address);
  if (newer_than)
    data.attachments.await_version(target, *newer_than, Deadline(call.client.time_left()));
  // It is this that says why a wait has failed.
  const std::uint64_t version =
      newer_than || target.storage_lock().is_torn()
          ? shm::wait_for_version(*target.lock, newer_than.value_or(0), kNoWait)
          : target.storage_lock().version();
  data.attachments.check_intact();
  return version;
}

}  // namespace tensord::server
