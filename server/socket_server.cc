#include "server/socket_server.h"

#include <spdlog/spdlog.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "core/fail.h"
#include "shm/socket.h"

namespace tensord::server {

// The gRPC socket comes second, so a client that reaches it can reach the other.
SocketServer::SocketServer(const Instance& instance, Store& store,
                           std::function<void(Fd)> serve_rpc)
    : store_(store),
      serve_rpc_(std::move(serve_rpc)),
      fd_listener_(instance.listen(shm::fd_socket_path(instance.socket()), SOCK_SEQPACKET)),
      rpc_listener_(instance.listen(instance.socket(), SOCK_STREAM)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      stop_(eventfd(0, EFD_CLOEXEC)),
      spare_(eventfd(0, EFD_CLOEXEC)) {
  if (!watch(fd_listener_.get()) || !watch(rpc_listener_.get()) || !watch(stop_.get())) {
    fail_os("cannot watch the sockets");
  }
  thread_ = std::thread([this] { run(); });
}

SocketServer::~SocketServer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

bool SocketServer::watch(int fd) const noexcept {
  epoll_event event{EPOLLIN, {.fd = fd}};
  return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0;
}

void SocketServer::run() {
  for (epoll_event event{};;) {
    if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    const int fd = event.data.fd;
    if (fd == stop_.get()) return;
    if (fd == rpc_listener_.get()) {
      if (Fd client = accept_from(fd)) serve_rpc_(std::move(client));
    } else if (fd == fd_listener_.get()) {
      Fd client = accept_from(fd);
      if (const int key = client.get(); client && watch(key)) clients_[key] = std::move(client);
    } else if (!answer(fd)) {
      clients_.erase(fd);
    }
  }
}

Fd SocketServer::accept_from(int listener) {
  Fd client(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!client && (errno == EMFILE || errno == ENFILE)) {
    // Left in the backlog, the connection would keep this thread spinning.
    spdlog::warn("{}", os_error(errno, "refused a connection").what());
    spare_ = Fd();
    spare_ = Fd(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    spare_ = Fd();
    spare_ = Fd(eventfd(0, EFD_CLOEXEC));
  }
  return client;
}

// False if the client is to be dropped.
bool SocketServer::answer(int client) {
  shm::FdRequest request;
  const auto packet = shm::receive_packet(client, writable_bytes_of(request), 0);
  if (!packet) return true;
  if (packet->size == 0) return false;
  shm::FdReply reply;
  try {
    if (packet->size != sizeof request || request.version != shm::kFdProtocolVersion) {
      fail(ErrorCode::kUnsupported, "the fd socket takes requests of ", sizeof request,
           " bytes in version ", shm::kFdProtocolVersion);
    }
    const auto opened = store_.segments().open_for_client(request.segment, request.ticket);
    std::vector fds = {opened.file.get()};
    if (request.want_liveness != 0) fds.push_back(store_.liveness_fd());
    if (opened.gpu_descriptor >= 0) fds.push_back(opened.gpu_descriptor);
    return shm::send_packet(client, bytes_of(reply), fds);
  } catch (const Error& error) {
    reply.error = static_cast<std::uint32_t>(error.code());
    std::string_view(error.what()).copy(reply.message.data(), reply.message.size() - 1);
    return shm::send_packet(client, bytes_of(reply), {});
  }
}

}  // namespace tensord::server
