// From gRPC's calls to the handlers, and from their errors to its statuses.
#pragma once

#include <functional>
#include <memory>

#include "server/host/metrics.h"
#include "server/values/held_locks.h"
#include "server/values/running_calls.h"
#include "server/values/stop_gate.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace tensord::server {

// What the services on the Unix socket and on TCP have in common.
struct Services {
  ServerState& store;
  Metrics* metrics;  // May be null.
  const std::size_t max_data_calls;
  const std::function<void(bool purge)> request_stop;

  MemberIndex members{};
  HeldLocks held_locks{};
  StopGate stop{};
};

std::unique_ptr<grpc::Service> make_service(Services& services, RunningCalls& calls,
                                            bool is_remote);

}  // namespace tensord::server
