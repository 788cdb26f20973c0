// Another machine's daemon, over TCP.
#pragma once

#include <tensord/store.h>

#include "client/rpc/grpc_connection.h"
#include "os/tcp.h"

namespace tensord::client {

// Not thread-safe. It connects when it must, and never retries.
class RemoteDaemon {
 public:
  RemoteDaemon(std::string_view address, const PullOptions& options);

  // A server-streaming method of tensord.v1.TensorService. False if the deadline passes before the
  // first message; after that, only a long silence is a Timeout.
  bool stream(std::string_view method, std::string_view request, Timeout until_first,
              const std::function<void(std::string_view)>& on_message);

 private:
  void connect();

  Endpoint endpoint_;
  std::string token_;
  std::string ca_file_;
  bool uses_tls_;
  std::optional<GrpcConnection> connection_;
};

}  // namespace tensord::client
