// The daemon's door to other machines, and who gets through it.
#pragma once

#include <string>

#include "os/tcp.h"

namespace tensord::server {

struct TcpOptions {
  // Refuses to go without a token, or without TLS beyond loopback, and a key that is not the
  // certificate's.
  void check() const;

  // For the value of an "authorization" header. The time that it takes betrays only the token's
  // length.
  bool admits(std::string_view authorization) const;

  Endpoint endpoint;
  std::string token;
  std::string tls_certificate;  // PEM, both. Empty for plain text.
  std::string tls_key;
};

// The file's contents, if they are such.
std::string read_certificate(const std::string& path);
std::string read_private_key(const std::string& path);

}  // namespace tensord::server
