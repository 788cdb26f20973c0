// A running call, as its handler sees it.
#pragma once

#include <functional>

#include "server/state.h"
#include "server/values/stop_gate.h"

namespace tensord::server {

class HeldLocks;
class MemberIndex;

class CallContext {
 public:
  ServerState& store;
  MemberIndex& members;
  HeldLocks& held_locks;
  StopGate& stop;
  const bool is_remote;       // It came over TCP.
  const Cancelled cancelled;  // By its client or its deadline, or because the daemon is stopping.

  // A little less than is left until the deadline, so that the client still learns what the call
  // was waiting for.
  virtual Timeout time_left() const = 0;

  virtual shm::Principal principal() const = 0;

 protected:
  CallContext(ServerState& store, MemberIndex& members, HeldLocks& held_locks, StopGate& stop,
              bool is_remote, Cancelled cancelled)
      : store(store),
        members(members),
        held_locks(held_locks),
        stop(stop),
        is_remote(is_remote),
        cancelled(std::move(cancelled)) {}
  ~CallContext() = default;
};

// Both throw Interrupted if the stream has broken. Receive returns false at its proper end.
template <typename Message>
using Send = std::function<void(const Message&)>;
template <typename Message>
using Receive = std::function<bool(Message&)>;

}  // namespace tensord::server
