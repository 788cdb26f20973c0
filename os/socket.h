// Unix sockets, and passing descriptors over them.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "os/file.h"

namespace tensord {

// The daemon's other files are beside its gRPC socket.
inline std::string fd_socket_path(const std::string& socket) { return socket + ".fd"; }
inline std::string lock_file_path(const std::string& socket) { return socket + ".lock"; }
inline std::string log_file_path(const std::string& socket) { return socket + ".log"; }

struct SocketChoice {
  std::string path;  // Absolute, and short enough for both sockets.
  bool is_per_user = false;
};

// `given` if it is not empty, else $TENSORD_SOCKET, else the system's socket if that exists, else
// one in a private folder of this user's, which is created.
SocketChoice choose_socket(const std::string& given);

// Creates a folder that only this user can enter, or checks that the one there is such.
void make_private_directory(const std::string& path);

// Both give non-blocking sockets. `type` is SOCK_STREAM or SOCK_SEQPACKET.
Fd listen_on(const std::string& path, int type);
// An empty Fd if nothing listens there.
Fd connect_to(const std::string& path, int type, const Deadline& deadline);

using Descriptors = std::array<Fd, 3>;

struct Packet {
  std::size_t size = 0;  // As sent, even if the buffer was smaller. 0 if the peer has gone.
  Descriptors fds;
};

// Neither blocks. False if the packet could not be sent.
bool send_packet(int socket, std::span<const std::byte> bytes, std::span<const int> fds) noexcept;
// Nothing if no packet has arrived. Descriptors beyond `max_fds` are discarded unopened.
std::optional<Packet> receive_packet(int socket, std::span<std::byte> buffer, std::size_t max_fds);

}  // namespace tensord
