// One thread that accepts connections on every socket, and answers those of the fd socket. It never
// blocks on a client, so a slow or malformed one holds nobody up.
#pragma once

#include <functional>
#include <optional>
#include <thread>
#include <unordered_map>

#include "server/host/admission.h"
#include "server/host/mutex.h"
#include "server/state.h"

namespace tensord::server {

class SocketServer {
 public:
  using ServeRpc = std::function<void(Fd connection, bool is_remote)>;

  // Connections to the gRPC socket, and to `tcp_listener` unless that is empty, go to `serve_rpc`.
  SocketServer(const Instance& instance, Fd tcp_listener, ServerState& store, const Limits& limits,
               ServeRpc serve_rpc);
  SocketServer(const SocketServer&) = delete;
  SocketServer& operator=(const SocketServer&) = delete;
  ~SocketServer() { stop(); }

  // Has the thread run the task, in place of any that it has not come to yet.
  void post(std::function<void()> task);

  // Accepts and answers no more.
  void stop();

  // After stop(). It includes the connections that were given away.
  void disconnect_all() const noexcept {
    admission_.disconnect_all();
    tcp_admission_.disconnect_all();
  }

 private:
  struct FdClient {
    Fd socket;
    std::optional<Handover::Mailbox> mailbox;
  };

  void run();
  bool watch(int fd) const noexcept;
  Fd accept_from(int listener);
  void refuse(int listener, int client, const Error& reason);
  bool answer(FdClient& client);
  bool send_descriptors(int client, const shm::FdRequest& request);
  bool send_mailbox(FdClient& client, std::uint64_t token);
  std::function<void()> take_task();

  ServerState& store_;
  ServeRpc serve_rpc_;
  Admission admission_;
  Admission tcp_admission_;
  Deadline next_warning_{kNoWait};
  Fd fd_listener_;
  Fd rpc_listener_;
  Fd tcp_listener_;
  Fd epoll_;
  Fd stop_;
  Fd posted_;
  Mutex task_mutex_;
  std::function<void()> task_ TENSORD_GUARDED_BY(task_mutex_);
  Fd spare_;  // Given up to accept and close a connection when descriptors have run out.
  std::unordered_map<int, FdClient> clients_;
  std::thread thread_;
};

}  // namespace tensord::server
