// What bounds the daemon's own memory, threads and descriptors. docs/memory.md lists every limit.
#pragma once

#include <cstddef>

namespace tensord::server {

struct Limits {
  std::size_t names = 1'000'000;
  std::size_t waiting_calls = 2048;    // Each has a thread.
  std::size_t data_calls = 2048;       // Likewise.
  std::size_t connections = 16384;     // On both Unix sockets together.
  std::size_t tcp_connections = 1024;  // Apart, so that strangers cannot keep local clients out.
};

}  // namespace tensord::server
