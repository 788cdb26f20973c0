#include "client/rpc/daemon_link.h"

#include <poll.h>
#include <sys/socket.h>
#include <tensord/options.h>

#include <cstring>
#include <optional>
#include <thread>

#include "client/rpc/grpc_connection.h"
#include "client/store/launcher.h"
#include "core/fail.h"
#include "os/fork.h"
#include "os/random.h"
#include "os/socket.h"
#include "os/socket_choice.h"
#include "proto/convert.h"

namespace tensord::client {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostIdle = 4;

Fd dial(const std::string& path, int type, const Deadline& deadline) {
  Fd fd = connect_to(path, type, deadline);
  if (!fd) throw Disconnected("nothing listens there");
  return fd;
}

}  // namespace

Timeout sum(Timeout a, Timeout b) {
  return a.is_forever() || b.is_forever() ? kForever : Timeout(a.duration() + b.duration());
}

std::string method_path(std::string_view method) {
  return str_cat("/tensord.v1.TensorService/", method);
}

// The daemon's own errors carry their code. The rest are gRPC's.
void throw_status(const GrpcStatus& status) {
  if (const auto code = proto::decode_status_details(status.details))
    throw Error(*code, status.message);
  switch (status.code) {
    case GrpcStatus::kUnauthenticated:
    case GrpcStatus::kPermissionDenied: throw Error(ErrorCode::kPermissionDenied, status.message);
    case GrpcStatus::kDeadlineExceeded: throw Error(ErrorCode::kTimeout, status.message);
    case GrpcStatus::kCancelled:
    case GrpcStatus::kUnavailable: throw Disconnected(status.message);
    case GrpcStatus::kResourceExhausted:
      fail(ErrorCode::kOutOfMemory, "the daemon is overloaded: ", status.message);
    case GrpcStatus::kUnimplemented:
      fail(ErrorCode::kUnsupported,
           status.is_inferred ? status.message + "; check the address, and the proxy's routes"
                              : "the daemon does not know this call; upgrade it");
    default:
      if (status.is_inferred) throw Disconnected(status.message);
  }
  fail(ErrorCode::kUnavailable, "the daemon failed with gRPC status ", status.code, ": ",
       status.message);
}

// Each is opened when first needed.
struct DaemonLink::Connections {
  Descriptors ask_fd_socket(std::span<const std::byte> request, shm::FdReply& reply,
                            const Deadline& deadline);

  // The mailbox's token, or 0 if there is none. It asks for one once, if the fd socket is open.
  std::uint64_t open_mailbox(const Deadline& deadline);

  // False if the mailbox is empty.
  bool collect(const DeliveryOptions& delivery);

  std::uint32_t generation = fork_generation();
  std::optional<GrpcConnection> grpc;
  Fd descriptors;
  ReplyWatch descriptor_watch;
  Fd mailbox;
  std::uint64_t mailbox_token = 0;  // It stays 0 until one is asked for.
};

Descriptors DaemonLink::Connections::ask_fd_socket(std::span<const std::byte> request,
                                                   shm::FdReply& reply, const Deadline& deadline) {
  const int socket = descriptors.get();
  const auto receive = [&] {
    return receive_packet(socket, writable_bytes_of(reply), std::tuple_size_v<Descriptors>);
  };
  std::optional<Packet> packet;
  for (const bool sent = send_packet(socket, request, {}); sent && !packet; packet = receive()) {
    if (!descriptor_watch.sees_reply_on(socket) && !wait_for_events(socket, POLLIN, deadline))
      fail(ErrorCode::kTimeout, "the daemon did not answer in time");
  }
  // If it turned the connection away, the kernel reports the reset before the reason.
  if (!packet || packet->size == 0) packet = receive();
  if (!packet || packet->size != sizeof reply) throw Disconnected("the connection was closed");
  return std::move(packet->fds);
}

std::uint64_t DaemonLink::Connections::open_mailbox(const Deadline& deadline) {
  if (descriptors && mailbox_token == 0) {
    mailbox_token = random_u64() | 1;
    shm::FdReply reply;  // A refusal brings no descriptor, and we do without.
    try {
      const shm::MailboxRequest request{.token = mailbox_token};
      mailbox = std::move(ask_fd_socket(bytes_of(request), reply, deadline)[0]);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
    }
  }
  return mailbox ? mailbox_token : 0;
}

bool DaemonLink::Connections::collect(const DeliveryOptions& delivery) {
  try {
    shm::SegmentKey key;
    std::optional<Packet> packet = receive_packet(mailbox.get(), writable_bytes_of(key), 2);
    if (!packet) return false;
    if (packet->size == sizeof key) delivery.on_delivery(key, std::move(packet->fds));
  } catch (const Error&) {  // The caller meets it again when it asks the fd socket.
  }
  return true;
}

DaemonLink::DaemonLink(std::string socket, Timeout timeout)
    : socket_(std::move(socket)), timeout_(timeout) {}

DaemonLink::~DaemonLink() = default;

void DaemonLink::call(std::string_view method, const Message& request, Message& response,
                      const CallOptions& options) {
  if (chores_) chores_();
  const std::string path = method_path(method);
  GrpcStatus status;
  call_with_retries(options, [&](Connections& connections, const Deadline& deadline) {
    const std::uint64_t mailbox =
        options.delivery != nullptr ? connections.open_mailbox(deadline) : 0;
    if (options.delivery != nullptr) options.delivery->set_mailbox(mailbox);
    const std::string bytes = request.SerializeAsString();
    if (bytes.size() > proto::kMaxRequestBytes) {
      fail_invalid("its description takes ", format_bytes(bytes.size()), "; the limit is ",
                   format_bytes(proto::kMaxRequestBytes));
    }
    if (!connections.grpc || !connections.grpc->can_call()) {
      connections.grpc.emplace(dial(socket_, SOCK_STREAM, deadline));
    }
    bool parsed = false;
    bool ended = false;
    const auto on_message = [&](std::string_view reply) {
      parsed = response.ParseFromString(reply);
      ended = parsed && options.on_response && !options.on_response();
      return !ended;
    };
    bool expects_delivery = mailbox != 0;
    const auto collect = [&] {
      if (expects_delivery) expects_delivery = !connections.collect(*options.delivery);
    };
    status =
        connections.grpc->call(path, bytes, deadline, std::cref(on_message), std::cref(collect));
    collect();
    if (ended) status.code = 0;
    if (status.code == 0 && !parsed)
      fail(ErrorCode::kUnavailable, "the daemon's reply is unreadable");
    if (status.code != 0 && status.details.empty()) throw_status(status);
  });
  // Out here, so that an ordinary refusal does not cost the connection.
  if (status.code != 0) throw_status(status);
}

Descriptors DaemonLink::fetch_descriptors(const shm::FdRequest& request) {
  shm::FdReply reply;
  Descriptors fds;
  call_with_retries({}, [&](Connections& connections, const Deadline& deadline) {
    Fd& socket = connections.descriptors;
    if (!socket) socket = dial(fd_socket_path(socket_), SOCK_SEQPACKET, deadline);
    fds = connections.ask_fd_socket(bytes_of(request), reply, deadline);
  });
  if (reply.error != 0) {
    throw Error(static_cast<ErrorCode>(reply.error),
                {reply.message.data(), strnlen(reply.message.data(), reply.message.size())});
  }
  return fds;
}

void DaemonLink::call_with_retries(const CallOptions& options, const Attempt& attempt) {
  const Deadline return_of_daemon(sum(options.allowance, timeout_));
  const Deadline deadline = timeout_.duration().count() == 0
                                ? Deadline(sum(options.allowance, ConnectOptions().timeout))
                                : return_of_daemon;
  for (std::chrono::nanoseconds pause = 0ms;;
       pause = std::min<std::chrono::nanoseconds>(2 * pause + 1ms, 50ms)) {
    // A pooled connection may be to a daemon that has gone, so retries use new ones.
    std::unique_ptr<Connections> connections =
        pause == 0ms ? take() : std::make_unique<Connections>();
    try {
      if (options.before_attempt) options.before_attempt();
      attempt(*connections, deadline);
      return give_back(std::move(connections));
    } catch (const Error& error) {
      // Out of descriptors, the connections are sound and could not be replaced.
      if (connections->grpc && !connections->grpc->can_call()) connections->grpc.reset();
      if (error.code() == ErrorCode::kOutOfMemory && !options.on_response)
        give_back(std::move(connections));
      throw;
    } catch (const Disconnected& failure) {
      if (is_interrupted()) fail(ErrorCode::kTimeout, "the call was interrupted");
      if (pause == 0ms) continue;
      if (options.patient && may_start_daemon_ && !deadline.expired() &&
          restart_daemon(socket_, deadline))
        continue;
      if (!options.patient || return_of_daemon.expired() || !is_daemon_expected(socket_)) {
        fail(ErrorCode::kUnavailable, "no daemon answers on ", quote(socket_), " (", failure.what(),
             "); ",
             socket_ == kSystemSocket && has_system_daemon()
                 ? "start it with `systemctl start tensord`. For a daemon of each user's own, "
                   "disable that unit and remove /run/tensord"
                 : "start tensord, or check the socket's path");
      }
    }
    std::this_thread::sleep_for(return_of_daemon.remaining(pause));
  }
}

std::unique_ptr<DaemonLink::Connections> DaemonLink::take() {
  const std::lock_guard lock(fork_mutex());
  // Closing an inherited socket leaves the parent's connection as it is.
  if (!idle_.empty() && idle_.back()->generation != fork_generation()) idle_.clear();
  if (idle_.empty()) return std::make_unique<Connections>();
  std::unique_ptr<Connections> connections = std::move(idle_.back());
  idle_.pop_back();
  return connections;
}

void DaemonLink::give_back(std::unique_ptr<Connections> connections) {
  const std::lock_guard lock(fork_mutex());
  if (idle_.size() < kMostIdle) idle_.push_back(std::move(connections));
}

}  // namespace tensord::client
