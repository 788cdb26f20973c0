#include "server/rpc/rpc_service.h"

#include <sys/socket.h>
#include <unistd.h>

#include <charconv>

#include "core/fail.h"
#include "proto/convert.h"
#include "server/host/log.h"
#include "server/rpc/handlers.h"
#include "tensord/v1/tensord.grpc.pb.h"

namespace tensord::server {
namespace {

using Context = grpc::ServerContext;

grpc::Status to_status(ErrorCode code, const std::string& message) {
  return {static_cast<grpc::StatusCode>(proto::status_code(code)), message,
          proto::encode_status_details(code, message)};
}

class Call final : public CallContext {
 public:
  Call(Services& services, bool is_remote, const Context& context)
      : CallContext(
            services.store, services.members, services.held_locks, services.stop, is_remote,
            [&services, &context] { return services.stop.is_draining() || context.IsCancelled(); }),
        context_(context) {}

  Timeout time_left() const override {
    using Wall = std::chrono::system_clock;
    if (context_.deadline() == Wall::time_point::max()) return kForever;
    const Wall::duration left = context_.deadline() - Wall::now();
    return left - std::min<Wall::duration>(left / 10, std::chrono::milliseconds(50));
  }

  // gRPC calls a local peer "fd:N", and a remote one "ipv4:ADDRESS:PORT".
  shm::Principal principal() const override {
    const std::string peer = context_.peer();
    const std::string address = peer.substr(peer.find(':') + 1);
    ucred credentials{0, geteuid(), 0};
    socklen_t size = sizeof credentials;
    int fd = -1;
    std::from_chars(address.data(), address.data() + address.size(), fd);
    if (!is_remote) getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
    return {static_cast<std::uint32_t>(credentials.pid), credentials.uid, "gRPC client",
            is_remote ? address : ""};
  }

 private:
  const Context& context_;
};

// One of the limited number of calls that may wait for a lock or for their client.
class CallPermit {
 public:
  explicit CallPermit(Services& services) : count_(services.data_calls) {
    if (count_++ < services.max_data_calls) return;
    --count_;
    fail(ErrorCode::kOutOfMemory, "the limit of ", services.max_data_calls,
         " calls on values and locks is reached; raise --max-data-calls");
  }
  CallPermit(const CallPermit&) = delete;
  CallPermit& operator=(const CallPermit&) = delete;
  ~CallPermit() { --count_; }

 private:
  std::atomic<std::size_t>& count_;
};

enum class Sort { kControl, kLocalControl, kData };

// The methods of the three shapes. A stop does not wait for a stream, since a client that does not
// read or write can block it.
#define TENSORD_UNARY(Method, sort)                                                               \
  grpc::Status Method(Context* context, const v1::Method##Request* in, v1::Method##Response* out) \
      override {                                                                                  \
    return run(#Method, sort, *context, [&](const Call& call) {                                   \
      const auto running = call.stop.admit_call();                                                \
      handle(call, *in, *out);                                                                    \
    });                                                                                           \
  }
#define TENSORD_SENDING(Method, sort)                                           \
  grpc::Status Method(Context* context, const v1::Method##Request* in,          \
                      grpc::ServerWriter<v1::Method##Response>* out) override { \
    return run(#Method, sort, *context,                                         \
               [&](const Call& call) { handle(call, *in, sender(*out)); });     \
  }
#define TENSORD_RECEIVING(Method, sort)                                              \
  grpc::Status Method(Context* context, grpc::ServerReader<v1::Method##Request>* in, \
                      v1::Method##Response* out) override {                          \
    return run(#Method, sort, *context,                                              \
               [&](const Call& call) { handle(call, receiver(call, *in), *out); });  \
  }

class Service final : public v1::TensorService::Service {
 public:
  Service(Services& services, bool is_remote) : services_(services), is_remote_(is_remote) {}

  TENSORD_UNARY(Create, Sort::kControl)
  TENSORD_UNARY(CreateChannel, Sort::kLocalControl)
  TENSORD_UNARY(Allocate, Sort::kLocalControl)
  TENSORD_UNARY(Commit, Sort::kLocalControl)
  TENSORD_UNARY(Open, Sort::kControl)
  TENSORD_UNARY(List, Sort::kControl)
  TENSORD_SENDING(Watch, Sort::kControl)
  TENSORD_UNARY(Delete, Sort::kControl)
  TENSORD_UNARY(Pin, Sort::kLocalControl)
  TENSORD_UNARY(Unpin, Sort::kLocalControl)
  TENSORD_UNARY(ListPins, Sort::kControl)
  TENSORD_SENDING(Read, Sort::kData)
  TENSORD_RECEIVING(Write, Sort::kData)
  TENSORD_UNARY(Apply, Sort::kData)
  TENSORD_SENDING(Lock, Sort::kData)
  TENSORD_UNARY(Unlock, Sort::kControl)  // It is what frees the permits.
  TENSORD_UNARY(Wait, Sort::kData)
  TENSORD_RECEIVING(Publish, Sort::kData)
  TENSORD_SENDING(Export, Sort::kData)
  TENSORD_UNARY(ListLocks, Sort::kControl)
  TENSORD_UNARY(Status, Sort::kControl)

  grpc::Status Ping(Context* context, const v1::PingRequest* /*in*/,
                    v1::PingResponse* /*out*/) override {
    return run("Ping", Sort::kControl, *context, [](const Call& /*call*/) {});
  }

  grpc::Status Shutdown(Context* context, const v1::ShutdownRequest* in,
                        v1::ShutdownResponse* /*out*/) override {
    return run("Shutdown", Sort::kLocalControl, *context,
               [&](const Call& /*call*/) { services_.request_stop(in->purge()); });
  }

 private:
  template <typename Message>
  static Send<Message> sender(grpc::ServerWriter<Message>& writer) {
    return [&writer](const Message& message) {
      if (!writer.Write(message)) throw Interrupted();
    };
  }

  template <typename Message>
  static Receive<Message> receiver(const Call& call, grpc::ServerReader<Message>& reader) {
    return [&call, &reader](Message& message) {
      const bool received = reader.Read(&message);
      if (call.cancelled()) throw Interrupted();
      return received;
    };
  }

  grpc::Status run(std::string_view method, Sort sort, const Context& context,
                   const std::function<void(const Call&)>& body) {
    const Clock::time_point start = Clock::now();
    grpc::Status status = translate([&] {
      if (services_.stop.is_draining()) throw Interrupted();
      if (sort == Sort::kLocalControl && is_remote_)
        fail(ErrorCode::kPermissionDenied, method,
             " is only for clients of the daemon's Unix socket");
      std::optional<CallPermit> permit;
      if (sort == Sort::kData) permit.emplace(services_);
      body(Call(services_, is_remote_, context));
    });
    if (services_.metrics != nullptr)
      services_.metrics->observe_call(method, status.error_code(), Clock::now() - start);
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
  const bool is_remote_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_service(Services& services, bool is_remote) {
  return std::make_unique<Service>(services, is_remote);
}

}  // namespace tensord::server
