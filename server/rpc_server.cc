#include "server/rpc_server.h"

#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <spdlog/spdlog.h>

#include <future>
#include <shared_mutex>
#include <thread>

#include "core/text.h"
#include "proto/convert.h"
#include "server/handlers.h"
#include "tensord/v1/tensord.grpc.pb.h"

namespace tensord::server {
namespace {

using Context = grpc::ServerContext;

// For replies to leave. Idle clients of our library do not answer gRPC's farewell, so a stop with
// any of them connected takes all of this time.
constexpr std::chrono::milliseconds kGoodbyeTime{100};

constexpr int kCallsPerConnection = 128;
constexpr int kWorkingCalls = 2048;  // Besides those that wait.
constexpr std::size_t kBufferBytes = 1 << 30;

grpc::Status to_status(ErrorCode code, const std::string& message) {
  return {static_cast<grpc::StatusCode>(proto::status_code(code)), message,
          proto::encode_status_details(code, message)};
}

// Without details, which tells clients to retry.
grpc::Status stopping() { return {grpc::UNAVAILABLE, "the daemon is stopping"}; }

class Service final : public v1::TensorService::Service {
 public:
  Service(Store& store, std::function<void(bool)> request_stop)
      : store_(store), request_stop_(std::move(request_stop)) {}

  void drain() {
    draining_ = true;
    store_.registry().interrupt_waits();
    const std::lock_guard no_calls(running_);
  }

  grpc::Status Ping(Context* /*context*/, const v1::PingRequest* /*in*/,
                    v1::PingResponse* /*out*/) override {
    return draining_ ? stopping() : grpc::Status::OK;
  }
  grpc::Status Create(Context* context, const v1::CreateRequest* in,
                      v1::CreateResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status CreateChannel(Context* context, const v1::CreateChannelRequest* in,
                             v1::CreateChannelResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status Allocate(Context* context, const v1::AllocateRequest* in,
                        v1::AllocateResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status Commit(Context* context, const v1::CommitRequest* in,
                      v1::CommitResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status Open(Context* context, const v1::OpenRequest* in, v1::OpenResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status List(Context* context, const v1::ListRequest* in, v1::ListResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status Delete(Context* context, const v1::DeleteRequest* in,
                      v1::DeleteResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status Pin(Context* context, const v1::PinRequest* in, v1::PinResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status Unpin(Context* context, const v1::UnpinRequest* in,
                     v1::UnpinResponse* out) override {
    return run(*context, *in, *out);
  }
  grpc::Status Status(Context* context, const v1::StatusRequest* in,
                      v1::StatusResponse* out) override {
    return run(*context, *in, *out);
  }
  // Stopping does not wait for it, since a client that does not read can block its writes.
  grpc::Status Watch(Context* context, const v1::WatchRequest* in,
                     grpc::ServerWriter<v1::WatchResponse>* out) override {
    return translate(*context, [&](const CallContext& call) {
      watch(call, *in, [out](const v1::WatchResponse& response) { return out->Write(response); });
      throw Interrupted();
    });
  }
  grpc::Status Shutdown(Context* /*context*/, const v1::ShutdownRequest* in,
                        v1::ShutdownResponse* /*out*/) override {
    request_stop_(in->purge());
    return grpc::Status::OK;
  }

 private:
  template <typename Request, typename Response>
  grpc::Status run(Context& context, const Request& request, Response& response) {
    if (draining_) return stopping();
    const std::shared_lock running(running_);
    return translate(context, [&](const CallContext& call) { handle(call, request, response); });
  }

  template <typename Body>
  grpc::Status translate(Context& context, const Body& body) {
    try {
      body(CallContext{store_, [&context] { return context.IsCancelled(); }});
      return grpc::Status::OK;
    } catch (const Error& error) {
      return to_status(error.code(), error.what());
    } catch (const Interrupted&) {
      return stopping();
    } catch (const std::bad_alloc&) {
      return to_status(ErrorCode::kOutOfMemory, "the daemon itself is out of memory");
    } catch (const std::exception& error) {
      spdlog::error("a call failed: {}", error.what());
      return {grpc::INTERNAL, error.what()};
    }
  }

  Store& store_;
  std::function<void(bool)> request_stop_;
  std::atomic<bool> draining_{false};
  std::shared_mutex running_;  // Each call shares it.
};

}  // namespace

struct RpcServer::State {
  State(Store& store, std::function<void(bool)> request_stop)
      : service(store, std::move(request_stop)) {}

  Service service;
  std::unique_ptr<grpc::Server> server;
};

RpcServer::RpcServer(Store& store, const Limits& limits, std::function<void(bool)> request_stop)
    : state_(std::make_unique<State>(store, std::move(request_stop))) {
  // Never undone, since gRPC's own clean-up takes 10 s once a write has had to wait.
  grpc_init();
  // What gRPC calls errors are mostly malformed clients, which must not be able to fill the log.
  gpr_set_log_function(
      [](gpr_log_func_args* entry) { spdlog::debug("gRPC: {}", quote(entry->message)); });
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(&state_->service);
  builder.SetMaxReceiveMessageSize(proto::kMaxRequestBytes);
  // A call has a thread until its reply has left, so one connection must not be able to take them
  // all.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kCallsPerConnection);
  builder.SetResourceQuota(
      grpc::ResourceQuota()
          .SetMaxThreads(static_cast<int>(limits.waiting_calls) + kWorkingCalls)
          .Resize(kBufferBytes));
  // Bandwidth probes and keepalives are pings, which a client without threads answers only during
  // its next call. A Unix socket needs neither.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // With fewer, gRPC ends and starts a thread for nearly every call.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 8);
  state_->server = builder.BuildAndStart();
  if (!state_->server) throw Error(ErrorCode::kUnavailable, "cannot start the gRPC server");
  state_->server->GetHealthCheckService()->SetServingStatus(v1::TensorService::service_full_name(),
                                                            true);
}

RpcServer::~RpcServer() = default;

void RpcServer::stop(const std::function<void()>& disconnect) {
  std::promise<void> stopped;
  const std::jthread watchdog([&disconnect, done = stopped.get_future()] {
    if (done.wait_for(2 * kGoodbyeTime) == std::future_status::timeout) disconnect();
  });
  state_->server->Shutdown(std::chrono::system_clock::now() + kGoodbyeTime);
  stopped.set_value();
}

void RpcServer::serve(Fd connection) {
  grpc::AddInsecureChannelFromFd(state_->server.get(), connection.release());
}

void RpcServer::drain() {
  state_->server->GetHealthCheckService()->Shutdown();
  state_->service.drain();
}

}  // namespace tensord::server
