// A running call, as its handler sees it.
#pragma once

#include <functional>

#include "server/state.h"
#include "server/values/running_calls.h"
#include "server/values/stop_gate.h"

namespace tensord::server {

class HeldLocks;
class MemberIndex;

struct CallContext {
  ServerState& store;
  MemberIndex& members;
  HeldLocks& held_locks;
  StopGate& stop;
  const Client& client;
  RunningCall& running;
  const bool is_remote;       // It came over TCP.
  const Cancelled cancelled;  // By its client or its deadline, or because the daemon is stopping.
};

// Both throw Interrupted if the stream has broken. Receive returns false at its proper end.
template <typename Message>
using Send = std::function<void(const Message&)>;
template <typename Message>
using Receive = std::function<bool(Message&)>;

// A stream in both directions. Its client may take any time over a request without having stalled.
template <typename Request, typename Response>
struct Conversation {
  std::function<void()> send_headers;  // Otherwise they leave with the first response.
  Send<Response> send;
  Receive<Request> receive;
};

}  // namespace tensord::server
