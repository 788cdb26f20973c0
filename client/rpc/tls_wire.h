#pragma once

#include "client/rpc/wire.h"

namespace tensord::client {

// Does the handshake, and throws PermissionDenied unless the server proves to be `host`. It trusts
// the authorities in `ca_file`, or the system's if that is empty.
std::unique_ptr<Wire> start_tls(Fd socket, const std::string& host, const std::string& ca_file,
                                const Deadline& deadline);

}  // namespace tensord::client
