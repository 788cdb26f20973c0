// The gRPC servers: one for the Unix socket, and perhaps one for TCP. They listen on nothing
// themselves, but are handed connections.
#pragma once

#include <functional>
#include <memory>

#include "server/config/tcp_options.h"
#include "server/rpc/rpc_service.h"

namespace tensord::server {

class RpcServer {
 public:
  RpcServer(Services& services, const Limits& limits, const std::optional<TcpOptions>& tcp);
  RpcServer(const RpcServer&) = delete;
  RpcServer& operator=(const RpcServer&) = delete;
  ~RpcServer();

  // Thread-safe. Takes an accepted, non-blocking connection.
  void serve(Fd connection, bool is_remote);

  // Fails the health checks, and takes the steps of a clean stop: see StopGate. New connections
  // must still be served meanwhile, since an Unlock may come on one.
  void drain();

  // After drain(). gRPC would wait for ever on a client that does not read, so unless the replies
  // leave soon, this calls `disconnect` from another thread.
  void stop(const std::function<void()>& disconnect);

 private:
  struct Server;

  Services& services_;
  RunningCalls calls_;
  std::vector<Server> servers_;  // The local one first.
};

}  // namespace tensord::server
