// TCP addresses and sockets, and the token that guards a daemon's.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "os/file.h"

namespace tensord {

struct Endpoint {
  // "HOST:PORT", with an IPv6 address in brackets.
  static Endpoint parse(std::string_view text);

  // Only 127.0.0.1, ::1 and localhost. What else a name resolves to can change.
  bool is_loopback() const noexcept;

  std::string to_string() const;

  std::string host;
  std::uint16_t port = 0;
};

// Non-blocking. If the port is 0, it becomes the one that the system has picked.
Fd listen_on(Endpoint& endpoint);

// Non-blocking, and tuned. Throws Unavailable.
Fd connect_to(const Endpoint& endpoint, const Deadline& deadline);

// No delay, and a peer that vanishes is noticed within half a minute.
void tune_connection(int fd) noexcept;

// The token without the white space around it. Refuses one that cannot be in a header.
std::string checked_token(std::string_view text);
std::string read_token(const std::string& path);

}  // namespace tensord
