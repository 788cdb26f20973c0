// From gRPC's calls to the handlers, and from their errors to its statuses.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <shared_mutex>

#include "server/host/metrics.h"
#include "server/values/held_locks.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace tensord::server {

// What the services on the Unix socket and on TCP have in common.
struct Services {
  // Refuses new calls, interrupts those that wait, and lets the rest finish.
  void drain();

  ServerState& store;
  Metrics* metrics;  // May be null.
  const std::size_t max_data_calls;
  const std::function<void(bool purge)> request_stop;

  HeldLocks held_locks{};
  std::atomic<std::size_t> data_calls{0};
  std::atomic<bool> draining{false};
  std::shared_mutex running{};  // Each call that must finish shares it.
};

std::unique_ptr<grpc::Service> make_service(Services& services, bool is_remote);

}  // namespace tensord::server
