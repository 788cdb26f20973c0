// Reaching the daemon on both its sockets: pooled connections, deadlines, and retries across a
// restart. Every request that goes through here must be safe to repeat.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "os/file.h"
#include "os/socket.h"
#include "proto/lite/message.h"
#include "shm/mailbox.h"

namespace tensord::client {

struct GrpcStatus;

Timeout sum(Timeout a, Timeout b);

// For a method of tensord.v1.TensorService.
std::string method_path(std::string_view method);

// Throws Disconnected if another attempt may do better, and otherwise an Error.
[[noreturn]] void throw_status(const GrpcStatus& status);

// For a call that can bring a delivery, as shm/mailbox.h describes.
struct DeliveryOptions {
  // Puts the token of the connection's mailbox, or 0, into the request. Runs before each attempt.
  std::function<void(std::uint64_t)> set_mailbox;
  // Runs if a delivery comes, mostly before the reply. An Error only loses the delivery.
  std::function<void(const shm::SegmentKey&, Descriptors)> on_delivery;
};

struct CallOptions {
  // How long the daemon may rightly take. The link's own timeout comes on top.
  Timeout allowance = kNoWait;
  // Whether to wait for a daemon that is not there.
  bool patient = true;
  // Runs before each attempt, and may update the request.
  std::function<void()> before_attempt{};
  // For a stream: runs when the response holds a message. Returning false ends the call.
  std::function<bool()> on_response{};
  const DeliveryOptions* delivery = nullptr;
};

// Thread-safe: each running call has a connection of its own. A forked child makes new ones.
class DaemonLink {
 public:
  using Message = lite::Message;

  // The timeout bounds the wait for a daemon that is not there, and for an answer. With kNoWait, a
  // daemon that is there still gets the default time to answer.
  DaemonLink(std::string socket, Timeout timeout);
  DaemonLink(const DaemonLink&) = delete;
  DaemonLink& operator=(const DaemonLink&) = delete;
  ~DaemonLink();

  const std::string& socket() const noexcept { return socket_; }

  // Patient calls otherwise restart a daemon that a client started, if it dies. Not thread-safe.
  void never_start_daemon() noexcept { may_start_daemon_ = false; }

  // For chores that have no thread to do them. Not thread-safe.
  void run_before_each_call(std::function<void()> chores) { chores_ = std::move(chores); }

  // A method of tensord.v1.TensorService.
  void call(std::string_view method, const Message& request, Message& response,
            const CallOptions& options = {});

  // In the order that shm::FdReply gives.
  Descriptors fetch_descriptors(const shm::FdRequest& request);

 private:
  struct Connections;
  using Attempt = std::function<void(Connections&, const Deadline&)>;

  void call_with_retries(const CallOptions& options, const Attempt& attempt);
  std::unique_ptr<Connections> take();
  void give_back(std::unique_ptr<Connections> connections);

  const std::string socket_;
  const Timeout timeout_;
  bool may_start_daemon_ = true;
  std::function<void()> chores_;
  std::vector<std::unique_ptr<Connections>> idle_;  // Under fork_mutex().
};

}  // namespace tensord::client
