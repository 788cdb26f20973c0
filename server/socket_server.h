// One thread that accepts connections on both sockets, and answers those of the fd socket. It never
// blocks on a client, so a slow or malformed one holds nobody up.
#pragma once

#include <functional>
#include <thread>
#include <unordered_map>

#include "server/admission.h"
#include "server/store.h"

namespace tensord::server {

class SocketServer {
 public:
  // Connections to the gRPC socket are given to `serve_rpc`.
  SocketServer(const Instance& instance, Store& store, const Limits& limits,
               std::function<void(Fd)> serve_rpc);
  SocketServer(const SocketServer&) = delete;
  SocketServer& operator=(const SocketServer&) = delete;
  ~SocketServer() { stop(); }

  // Accepts and answers no more.
  void stop();

  // After stop(). It includes the connections that were given away.
  void disconnect_all() const noexcept { admission_.disconnect_all(); }

 private:
  void run();
  bool watch(int fd) const noexcept;
  Fd accept_from(int listener);
  void refuse(int listener, int client, const Error& reason);
  bool answer(int client);

  Store& store_;
  std::function<void(Fd)> serve_rpc_;
  Admission admission_;
  Deadline next_warning_{kNoWait};
  Fd fd_listener_;
  Fd rpc_listener_;
  Fd epoll_;
  Fd stop_;
  Fd spare_;  // Given up to accept and close a connection when descriptors have run out.
  std::unordered_map<int, Fd> clients_;
  std::thread thread_;
};

}  // namespace tensord::server
