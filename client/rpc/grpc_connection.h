// gRPC over HTTP/2 on one socket, one call at a time, on the caller's thread.
//
// grpc++ is not used here because it does not survive fork(), starts threads, and clashes with
// other copies of gRPC in the same process.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "client/rpc/reply_watch.h"
#include "client/rpc/wire.h"

struct nghttp2_session;

namespace tensord::client {

struct GrpcStatus {
  // Those of gRPC's codes that mean something here.
  enum Code : int {
    kCancelled = 1,
    kUnknown = 2,
    kDeadlineExceeded = 4,
    kPermissionDenied = 7,
    kResourceExhausted = 8,
    kUnimplemented = 12,
    kInternal = 13,
    kUnavailable = 14,
    kUnauthenticated = 16,
  };

  int code = -1;
  std::string message;
  std::string details;  // "grpc-status-details-bin", decoded.
  // The reply had no status, so this one stands for its HTTP status or the reset of its stream.
  bool is_inferred = false;
};

// What every call says of whom it is for.
struct Origin {
  std::string scheme = "http";
  std::string authority = "localhost";
  std::string authorization{};
};

// Not thread-safe. After an exception it must be destroyed, which cancels the call.
class GrpcConnection {
 public:
  // Gets each message of the reply. Returning false cancels the call.
  using OnMessage = std::function<bool(std::string_view)>;

  GrpcConnection(std::unique_ptr<Wire> wire, Origin origin);
  explicit GrpcConnection(Fd socket)
      : GrpcConnection(std::make_unique<Wire>(std::move(socket)), {}) {}
  GrpcConnection(const GrpcConnection&) = delete;
  GrpcConnection& operator=(const GrpcConnection&) = delete;
  ~GrpcConnection();

  // A unary or server-streaming call to "/package.Service/Method". Throws Disconnected, Timeout,
  // or OutOfMemory if the server has no room for the connection. `on_message` may move the
  // deadline. `meanwhile` is as for ReplyWatch, so it may never run.
  GrpcStatus call(std::string_view method, std::string_view request, const Deadline& deadline,
                  const OnMessage& on_message, const std::function<void()>& meanwhile = {});

  // False once the server has said GOAWAY, or the stream ids have run out.
  bool can_call() const noexcept;

 private:
  struct Call;

  bool send_pending();
  void receive();

  std::unique_ptr<Wire> wire_;
  Origin origin_;
  std::unique_ptr<nghttp2_session, void (*)(nghttp2_session*)> session_;
  std::string unsent_;
  ReplyWatch watch_;
  std::unique_ptr<std::array<char, 256 << 10>> arrived_;
  std::array<char, 256> refusal_{};  // Why the server turned the connection away, if it said.
};

}  // namespace tensord::client
