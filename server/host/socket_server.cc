#include "server/host/socket_server.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "core/fail.h"
#include "os/socket.h"
#include "os/tcp.h"
#include "server/host/log.h"
#include "shm/mailbox.h"

namespace tensord::server {
namespace {

shm::FdReply reply_for(const Error& error) {
  shm::FdReply reply{static_cast<std::uint32_t>(error.code())};
  std::string_view(error.what()).copy(reply.message.data(), reply.message.size() - 1);
  return reply;
}

std::uint32_t pid_of_peer(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return static_cast<std::uint32_t>(peer.pid);
}

// An empty SETTINGS frame, which must come first, then GOAWAY with ENHANCE_YOUR_CALM and the
// reason.
std::string http2_refusal(std::string_view reason) {
  reason = reason.substr(0, 200);
  const auto frame = [](char type, const std::string& payload) {
    return std::string{0, 0, static_cast<char>(payload.size()), type, 0, 0, 0, 0, 0} + payload;
  };
  return frame(4, "") + frame(7, std::string{0, 0, 0, 0, 0, 0, 0, 11}.append(reason));
}

}  // namespace

// The gRPC socket comes second, so a client that reaches it can reach the other.
SocketServer::SocketServer(const Instance& instance, Fd tcp_listener, ServerState& store,
                           const Limits& limits, ServeRpc serve_rpc)
    : store_(store),
      serve_rpc_(std::move(serve_rpc)),
      admission_(limits.connections, "--max-connections", 1),
      tcp_admission_(limits.tcp_connections, "--max-tcp-connections", 4),
      fd_listener_(instance.listen(fd_socket_path(instance.socket()), SOCK_SEQPACKET)),
      rpc_listener_(instance.listen(instance.socket(), SOCK_STREAM)),
      tcp_listener_(std::move(tcp_listener)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      stop_(eventfd(0, EFD_CLOEXEC)),
      posted_(eventfd(0, EFD_CLOEXEC)),
      spare_(eventfd(0, EFD_CLOEXEC)) {
  if (!watch(fd_listener_.get()) || !watch(rpc_listener_.get()) || !watch(stop_.get()) ||
      !watch(posted_.get()) || (tcp_listener_ && !watch(tcp_listener_.get()))) {
    fail_os("cannot watch the sockets");
  }
  thread_ = std::thread([this] { run(); });
}

void SocketServer::post(std::function<void()> task) {
  const MutexLock lock(task_mutex_);
  task_ = std::move(task);
  eventfd_write(posted_.get(), 1);
}

std::function<void()> SocketServer::take_task() {
  const MutexLock lock(task_mutex_);
  eventfd_t count = 0;
  eventfd_read(posted_.get(), &count);
  return std::move(task_);
}

void SocketServer::stop() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
  tcp_listener_ = Fd();
  rpc_listener_ = Fd();
  fd_listener_ = Fd();
}

bool SocketServer::watch(int fd) const noexcept {
  epoll_event event{EPOLLIN, {.fd = fd}};
  return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0;
}

void SocketServer::run() {
  constexpr std::chrono::milliseconds kLookEvery{1000};
  const int longest_wait = tcp_listener_ ? kLookEvery.count() : -1;
  Deadline next_look(kLookEvery);
  for (epoll_event event{};;) {
    if (next_look.expired()) {
      tcp_admission_.disconnect_vanished();
      next_look = Deadline(kLookEvery);
    }
    if (epoll_wait(epoll_.get(), &event, 1, longest_wait) != 1) continue;
    const int fd = event.data.fd;
    if (fd == stop_.get()) return;
    if (fd == posted_.get()) {
      take_task()();
    } else if (fd == rpc_listener_.get()) {
      if (Fd client = accept_from(fd)) serve_rpc_(std::move(client), false);
    } else if (fd == tcp_listener_.get()) {
      Fd client = accept_from(fd);
      if (!client) continue;
      tune_connection(client.get());
      serve_rpc_(std::move(client), true);
    } else if (fd == fd_listener_.get()) {
      Fd client = accept_from(fd);
      if (const int key = client.get(); client && watch(key))
        clients_[key].socket = std::move(client);
    } else if (!answer(clients_.at(fd))) {
      clients_.erase(fd);
    }
  }
}

// Empty if there was none, or it was refused.
Fd SocketServer::accept_from(int listener) {
  constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
  Fd client(accept4(listener, nullptr, nullptr, kFlags));
  if (client) {
    const std::optional<std::string> objection =
        (listener == tcp_listener_.get() ? tcp_admission_ : admission_).admit(client.get());
    if (!objection) return client;
    refuse(listener, client.get(), {ErrorCode::kOutOfMemory, *objection});
  } else if (errno == EMFILE || errno == ENFILE) {
    // Left in the backlog, the connection would keep this thread spinning.
    const Error reason = os_error(errno, "the daemon cannot accept a connection");
    spare_ = Fd();
    refuse(listener, Fd(accept4(listener, nullptr, nullptr, kFlags)).get(), reason);
    spare_ = Fd(eventfd(0, EFD_CLOEXEC));
  }
  return {};
}

void SocketServer::refuse(int listener, int client, const Error& reason) {
  if (next_warning_.expired()) {
    log_line(LogLevel::kWarning, "refused a connection: ", reason.what());
    next_warning_ = Deadline(std::chrono::seconds(10));
  }
  if (listener == fd_listener_.get()) {
    send_packet(client, bytes_of(reply_for(reason)), {});
  } else {
    const std::string frames = http2_refusal(reason.what());
    send_packet(client, std::as_bytes(std::span(frames)), {});
  }
}

// These three return false if the client is to be dropped.

bool SocketServer::answer(FdClient& client) {
  const int socket = client.socket.get();
  std::array<std::byte, sizeof(shm::FdRequest)> bytes{};
  const auto packet = receive_packet(socket, bytes, 0);
  if (!packet) return true;
  if (packet->size == 0) return false;
  const auto holds = [&](auto& request) {
    std::copy_n(bytes.begin(), sizeof request, writable_bytes_of(request).begin());
    return packet->size == sizeof request;
  };
  try {
    if (shm::FdRequest request; holds(request) && request.version == shm::kFdProtocolVersion)
      return send_descriptors(socket, request);
    if (shm::MailboxRequest request; holds(request) && request.magic == shm::kMailboxMagic)
      return send_mailbox(client, request.token);
    fail(ErrorCode::kUnsupported, "the fd socket takes requests of ", sizeof(shm::FdRequest),
         " bytes in version ", shm::kFdProtocolVersion);
  } catch (const Error& error) {
    return send_packet(socket, bytes_of(reply_for(error)), {});
  }
}

bool SocketServer::send_descriptors(int client, const shm::FdRequest& request) {
  const auto opened = store_.handover().open(request.segment, request.ticket, pid_of_peer(client),
                                             request.want_liveness == shm::kLivenessUnderMps);
  std::vector fds = {opened.file.get()};
  if (request.want_liveness != 0) fds.push_back(store_.liveness_fd());
  if (opened.gpu_descriptor >= 0) fds.push_back(opened.gpu_descriptor);
  return send_packet(client, bytes_of(shm::FdReply()), fds);
}

bool SocketServer::send_mailbox(FdClient& client, std::uint64_t token) {
  const int socket = client.socket.get();
  const Handover::Mailbox& mailbox =
      client.mailbox.emplace(store_.handover(), token, pid_of_peer(socket));
  return send_packet(socket, bytes_of(shm::FdReply()), std::array{mailbox.receiving_end()});
}

}  // namespace tensord::server
