#include "client/rpc/wire.h"

#include <sys/socket.h>

namespace tensord::client {
namespace {

std::size_t bytes_moved(ssize_t result) {
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  if (result <= 0) throw Disconnected("the connection was closed");
  return static_cast<std::size_t>(result);
}

}  // namespace

// Closing alone would leave the call running for as long as a forked child has the descriptor.
Wire::~Wire() {
  if (generation_ == fork_generation()) shutdown(fd(), SHUT_RDWR);
}

std::size_t Wire::send(std::string_view bytes) {
  return bytes_moved(::send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

std::size_t Wire::receive(std::span<char> into) {
  return bytes_moved(recv(fd(), into.data(), into.size(), 0));
}

}  // namespace tensord::client
