#include "server/rpc/rpc_service.h"

#include <grpc/grpc.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/support/method_handler.h>
#include <sys/socket.h>
#include <unistd.h>

#include <charconv>
#include <deque>

#include "core/fail.h"
#include "os/tcp.h"
#include "proto/convert.h"
#include "server/host/log.h"
#include "server/rpc/handlers.h"
#include "server/rpc/health.h"
#include "server/rpc/message_stream.h"

namespace tensord::server {
namespace {

using Context = grpc::ServerContext;

grpc::Status to_status(ErrorCode code, const std::string& message) {
  return {static_cast<grpc::StatusCode>(proto::status_code(code)), message,
          proto::encode_status_details(code, message)};
}

// For a call that is cut off. From Open and Watch, ABORTED would say that names have changed.
grpc::StatusCode cut_off_code(CallKind kind) {
  return kind == CallKind::kControl || kind == CallKind::kWatch ? grpc::UNAVAILABLE : grpc::ABORTED;
}

class GrpcClient final : public Client {
 public:
  GrpcClient(Context& context, bool is_remote, CallKind kind)
      : context_(context), peer_(context.peer()), is_remote_(is_remote), kind_(kind) {}

  Timeout time_left() const override {
    using Wall = std::chrono::system_clock;
    if (context_.deadline() == Wall::time_point::max()) return kForever;
    const Wall::duration left = context_.deadline() - Wall::now();
    return left - std::min<Wall::duration>(left / 10, std::chrono::milliseconds(50));
  }

  shm::Principal principal() const override {
    ucred credentials{0, geteuid(), 0};
    socklen_t size = sizeof credentials;
    if (!is_remote_) getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &credentials, &size);
    return {static_cast<std::uint32_t>(credentials.pid), credentials.uid, "gRPC client",
            std::string(is_remote_ ? address() : "")};
  }

  const std::string& connection() const override { return peer_; }

  // Unlike TryCancel(), this tells the client why.
  void abort(const std::string& reason) override {
    grpc_call_cancel_with_status(context_.c_call(),
                                 static_cast<grpc_status_code>(cut_off_code(kind_)), reason.c_str(),
                                 nullptr);
  }

  void disconnect() override {
    if (!is_remote_) {
      shutdown(fd(), SHUT_RDWR);  // gRPC keeps it open while a call is blocked on it.
      return;
    }
    abandon_connections([this](const Endpoint& peer) {
      return address().ends_with(str_cat(":", peer.port)) &&
             (address().starts_with(peer.host + ":") ||
              address().starts_with("%5B" + peer.host + "%"));
    });
  }

 private:
  // gRPC calls a local peer "fd:N", and a remote one "ipv4:ADDRESS:PORT" or
  // "ipv6:%5BADDRESS%5D:PORT".
  std::string_view address() const { return std::string_view(peer_).substr(peer_.find(':') + 1); }

  int fd() const {
    int number = -1;
    std::from_chars(address().begin(), address().end(), number);
    return number;
  }

  Context& context_;
  const std::string peer_;
  const bool is_remote_;
  const CallKind kind_;
};

template <typename Request>
void receive_first(const CallContext& call, MessageStream& stream, Request& request) {
  stream.receive_first(request);
  if constexpr (requires { request.name(); }) call.running.set_name(request.name());
}

// The methods of the four shapes. A stop does not wait for a stream, since a client that does not
// read or write can block it. A reply leaves as bytes, once the messages have been freed.

template <typename Request, typename Response>
void serve_unary(const CallContext& call, MessageStream& stream) {
  stream.reply([&] {
    Request request;
    Response response;
    receive_first(call, stream, request);
    call.running.end_upload();
    const StopGate::Pass pass = call.stop.admit_call();
    handle(call, request, response);
    return MessageStream::serialize(response);
  }());
}

template <typename Request, typename Response>
void serve_sending(const CallContext& call, MessageStream& stream) {
  Request request;
  receive_first(call, stream, request);
  handle(call, request, Send<Response>([&](const Response& response) { stream.send(response); }));
}

template <typename Request, typename Response>
void serve_receiving(const CallContext& call, MessageStream& stream) {
  Request first;
  Response response;
  receive_first(call, stream, first);
  const Receive<Request> receive = [&](Request& request) {
    const bool has_more = stream.receive(request);
    if (call.cancelled()) throw Interrupted();
    if (!has_more) call.running.end_upload();
    return has_more;
  };
  handle(call, first, receive, response);
  stream.reply(MessageStream::serialize(response));
}

template <typename Request, typename Response>
void serve_conversing(const CallContext& call, MessageStream& stream) {
  Request first;
  receive_first(call, stream, first);
  handle(
      call, first,
      Conversation<Request, Response>{
          [&] { stream.send_headers(); }, [&](const Response& response) { stream.send(response); },
          [&](Request& request) { return stream.receive(request, MessageStream::Pace::kAny); }});
}

class Service final : public grpc::Service {
 public:
  Service(Services& services, RunningCalls& calls, bool is_remote)
      : services_(services), calls_(calls), is_remote_(is_remote) {
    using enum CallKind;
    constexpr bool kLocal = true;
    // First, since reflection names the service after the last.
    add_at("/grpc.health.v1.Health/Check", {"HealthCheck", check_health, kControl});
    add_at("/grpc.health.v1.Health/Watch", {"HealthWatch", watch_health, kWatch});
#define TENSORD_METHOD(Name, shape) #Name, serve_##shape < v1::Name##Request, v1::Name##Response>
    add({TENSORD_METHOD(Create, unary), kControl});
    add({TENSORD_METHOD(CreateChannel, unary), kControl});
    add({TENSORD_METHOD(CreateTable, unary), kControl});
    add({TENSORD_METHOD(GrowTable, unary), kControl, kLocal});
    add({TENSORD_METHOD(Allocate, unary), kControl, kLocal});
    add({TENSORD_METHOD(Commit, unary), kControl, kLocal});
    add({TENSORD_METHOD(CommitMany, unary), kControl, kLocal});
    add({TENSORD_METHOD(Open, unary), kControl});
    add({TENSORD_METHOD(OpenMany, sending), kControl, kLocal});
    add({TENSORD_METHOD(List, unary), kControl});
    add({TENSORD_METHOD(Watch, sending), kWatch});
    add({TENSORD_METHOD(Delete, unary), kControl});
    add({TENSORD_METHOD(Versions, unary), kControl});
    add({TENSORD_METHOD(Rollback, unary), kControl});
    add({TENSORD_METHOD(Flush, unary), kData});
    add({TENSORD_METHOD(Pin, unary), kControl, kLocal});
    add({TENSORD_METHOD(Unpin, unary), kControl, kLocal});
    add({TENSORD_METHOD(ListHolders, unary), kControl});
    add({TENSORD_METHOD(Read, sending), kData});
    add({TENSORD_METHOD(Write, receiving), kUpload});
    add({TENSORD_METHOD(Apply, unary), kUpload});
    add({TENSORD_METHOD(Put, unary), kUpload});
    add({TENSORD_METHOD(Append, unary), kUpload});
    add({TENSORD_METHOD(Send, unary), kUpload});
    add({TENSORD_METHOD(Receive, conversing), kData});
    add({TENSORD_METHOD(Lock, sending), kLock});
    add({TENSORD_METHOD(Unlock, unary), kRelease});
    add({TENSORD_METHOD(Wait, unary), kData});
    add({TENSORD_METHOD(Publish, receiving), kUpload});
    add({TENSORD_METHOD(Export, sending), kData});
    add({TENSORD_METHOD(ListLocks, unary), kControl});
    add({TENSORD_METHOD(Status, unary), kControl});
#undef TENSORD_METHOD
    const auto ping = [](const CallContext& call, MessageStream& stream) {
      v1::PingRequest request;
      receive_first(call, stream, request);
      stream.reply(MessageStream::serialize(v1::PingResponse()));
    };
    const auto stop = [this](const CallContext& call, MessageStream& stream) {
      v1::ShutdownRequest request;
      receive_first(call, stream, request);
      services_.request_stop(request.purge());
      stream.reply(MessageStream::serialize(v1::ShutdownResponse()));
    };
    add({"Ping", ping, kControl});
    add({"Shutdown", stop, kControl, kLocal});
  }

 private:
  struct Method {
    std::string_view name;
    std::function<void(const CallContext&, MessageStream&)> serve;
    CallKind kind;
    bool is_local = false;
  };

  void add(const Method& method) {
    add_at(paths_.emplace_back(str_cat("/tensord.v1.TensorService/", method.name)).c_str(), method);
  }

  // As a generated service does, but see message_stream.h.
  void add_at(const char* path, const Method& method) {
    using namespace grpc::internal;
    AddMethod(
        new RpcServiceMethod(path, RpcMethod::BIDI_STREAMING,
                             new BidiStreamingHandler<Service, grpc::ByteBuffer, grpc::ByteBuffer>(
                                 [method](Service* self, Context* context, ByteStream* bytes) {
                                   return self->run(method, *context, *bytes);
                                 },
                                 this)));
  }

  grpc::Status run(const Method& method, Context& context, ByteStream& bytes) {
    const Clock::time_point start = Clock::now();
    GrpcClient client(context, is_remote_, method.kind);
    std::optional<RunningCall> running;
    const Cancelled cancelled = [this, &context] {
      return services_.stop.is_draining() || context.IsCancelled();
    };
    grpc::Status status = translate([&] {
      if (services_.stop.is_draining()) throw Interrupted();
      if (method.is_local && is_remote_)
        fail(ErrorCode::kPermissionDenied, method.name,
             " is only for clients of the daemon's Unix socket");
      running.emplace(calls_, method.name, method.kind, client, cancelled);
      running->admit();
      MessageStream stream(context, bytes, *running);
      method.serve({services_.store, services_.members, services_.held_locks, services_.stop,
                    client, *running, is_remote_, cancelled},
                   stream);
    });
    if (running && running->is_cut_off()) status = {cut_off_code(method.kind), "it was cut off"};
    if (services_.metrics != nullptr)
      services_.metrics->observe_call(method.name, status.error_code(), Clock::now() - start);
    return status;
  }

  template <typename Body>
  grpc::Status translate(const Body& body) const {
    // Without details, which tells clients to retry.
    const auto interrupted = [this] {
      return services_.stop.is_stopping()
                 ? grpc::Status(grpc::UNAVAILABLE, "the daemon is stopping")
                 : grpc::Status(grpc::CANCELLED,
                                "the call, or the Lock stream of its token, has ended");
    };
    try {
      body();
      return grpc::Status::OK;
    } catch (const Error& error) {
      return error.code() == ErrorCode::kTimeout && services_.stop.is_draining()
                 ? interrupted()
                 : to_status(error.code(), error.what());
    } catch (const Interrupted&) {
      return interrupted();
    } catch (const std::bad_alloc&) {
      return to_status(ErrorCode::kOutOfMemory, "the daemon itself is out of memory");
    } catch (const std::exception& error) {
      log_line(LogLevel::kError, "a call failed: ", quote(error.what()));
      return {grpc::INTERNAL, error.what()};
    }
  }

  Services& services_;
  RunningCalls& calls_;
  const bool is_remote_;
  std::deque<std::string> paths_;  // gRPC keeps pointers to them.
};

}  // namespace

std::unique_ptr<grpc::Service> make_service(Services& services, RunningCalls& calls,
                                            bool is_remote) {
  return std::make_unique<Service>(services, calls, is_remote);
}

}  // namespace tensord::server
