// From gRPC's calls to the handlers, and from their errors to its statuses.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "server/host/metrics.h"
#include "server/values/held_locks.h"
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
  std::atomic<std::size_t> data_calls{0};
  StopGate stop{};
};

std::unique_ptr<grpc::Service> make_service(Services& services, bool is_remote);

}  // namespace tensord::server
