// The gRPC server. Nothing else in the daemon sees grpc++.
#pragma once

#include <functional>
#include <memory>

#include "server/store.h"

namespace tensord::server {

class RpcServer {
 public:
  // A Shutdown call invokes `request_stop`, from any thread, with whether to purge.
  RpcServer(Store& store, const Limits& limits, std::function<void(bool)> request_stop);
  RpcServer(const RpcServer&) = delete;
  RpcServer& operator=(const RpcServer&) = delete;
  ~RpcServer();

  // Thread-safe. Takes an accepted, non-blocking connection.
  void serve(Fd connection);

  // Refuses new calls, interrupts those that wait, and lets the rest finish.
  void drain();

  // After drain(). gRPC would wait for ever on a client that does not read, so unless the replies
  // leave soon, this calls `disconnect` from another thread.
  void stop(const std::function<void()>& disconnect);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensord::server
