#include "server/rpc/rpc_server.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/auth_metadata_processor.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <future>
#include <thread>

#include "core/text.h"
#include "proto/convert.h"
#include "server/host/log.h"
#include "server/rpc/grpc_setup.h"

namespace tensord::server {
namespace {

// For the holders of Lock streams. It is half of what Docker allows before SIGKILL, which is less
// than Kubernetes and systemd do, and leaves the rest for running calls.
constexpr std::chrono::seconds kUnlockTime{5};

// For replies to leave. Idle clients of our library do not answer gRPC's farewell, so a stop with
// any of them connected takes all of this time.
constexpr std::chrono::milliseconds kGoodbyeTime{100};

// For releases, and for calls that have ended but whose status has not left.
constexpr std::size_t kSpareThreads = 2048;
// For requests that have not been parsed. Past it gRPC cancels calls at random, even Lock streams,
// so it is well above what RunningCalls lets in.
constexpr std::size_t kBufferBytes = std::size_t{3} * proto::kMaxRequestBytes;
constexpr int kHandshakeMillis = 10'000;
constexpr int kIdleMillis = 300'000;

// It sees a call's headers first, so a stranger gets no thread, and no buffer for a request.
class TokenCheck final : public grpc::AuthMetadataProcessor {
 public:
  explicit TokenCheck(TcpOptions options) : options_(std::move(options)) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const auto found = metadata.find("authorization");
    if (found != metadata.end() && options_.admits({found->second.data(), found->second.size()}))
      return grpc::Status::OK;
    const auto now = Clock::now();
    if (Clock::time_point due = next_warning_;
        now >= due && next_warning_.compare_exchange_strong(due, now + std::chrono::seconds(10)))
      log_line(LogLevel::kWarning, "refused a call over TCP whose token is wrong or missing");
    return {grpc::UNAUTHENTICATED,
            found != metadata.end()
                ? "the token is wrong"
                : "a token is needed, as the metadata \"authorization: Bearer TOKEN\""};
  }

 private:
  const TcpOptions options_;
  std::atomic<Clock::time_point> next_warning_{};
};

std::shared_ptr<grpc::ServerCredentials> credentials_for(const TcpOptions& tcp) {
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({tcp.tls_key, tcp.tls_certificate});
  // The local kind is plain text, from loopback alone.
  auto credentials = tcp.tls_key.empty() ? grpc::experimental::LocalServerCredentials(LOCAL_TCP)
                                         : grpc::SslServerCredentials(tls);
  credentials->SetAuthMetadataProcessor(std::make_shared<TokenCheck>(tcp));
  return credentials;
}

}  // namespace

struct RpcServer::Server {
  // Without TCP options it is the local one.
  Server(Services& services, RunningCalls& calls, const TcpOptions* tcp)
      : service(make_service(services, calls, tcp != nullptr)) {
    grpc::ServerBuilder builder;
    builder.RegisterService(service.get());
    builder.SetMaxReceiveMessageSize(proto::kMaxRequestBytes);
    // An Unlock must get past both of these, so the limits that calls do meet are our own.
    const auto as_int = [](std::size_t n) {
      return static_cast<int>(std::min<std::size_t>(n, INT_MAX));
    };
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                               as_int(calls.most_on_one_connection()));
    builder.SetResourceQuota(grpc::ResourceQuota()
                                 .SetMaxThreads(as_int(calls.most_at_once() + kSpareThreads))
                                 .Resize(kBufferBytes));
    // Newer gRPC also sheds calls by limits of its own, which older ones have no names for.
    builder.AddChannelArgument("grpc.http.overload_protection", 0);
    for (const char* limit :
         {"grpc.server.max_pending_requests", "grpc.server.max_pending_requests_hard_limit"})
      builder.AddChannelArgument(limit, INT_MAX);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // Keepalives and bandwidth probes are pings, which a client without threads answers only during
    // its next call. TCP has the kernel's keepalives, and a Unix socket needs neither.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);
    // gRPC would cut off a client whose own keepalives come too often, and so revoke its locks.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    if (tcp == nullptr) {
      builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    } else {
      builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMillis);
      builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMillis);
      acceptor = add_acceptor(builder, credentials_for(*tcp));
    }
    // With fewer, gRPC ends and starts a thread for nearly every call.
    builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 8);
    server = builder.BuildAndStart();
    if (!server) throw Error(ErrorCode::kUnavailable, "cannot start the gRPC server");
  }

  std::unique_ptr<grpc::Service> service;
  Acceptor acceptor;
  std::unique_ptr<grpc::Server> server;
};

RpcServer::RpcServer(Services& services, const Limits& limits, const std::optional<TcpOptions>& tcp)
    : services_(services), calls_(services.store, services.max_data_calls, limits.waiting_calls) {
  // Never undone, since gRPC's own clean-up takes 10 s once a write has had to wait.
  grpc_init();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  servers_.emplace_back(services, calls_, nullptr);
  if (tcp) servers_.emplace_back(services, calls_, &*tcp);
}

RpcServer::~RpcServer() = default;

void RpcServer::serve(Fd connection, bool is_remote) {
  if (!is_remote)
    return grpc::AddInsecureChannelFromFd(servers_.front().server.get(), connection.release());
  servers_.at(1).acceptor(std::move(connection));
}

void RpcServer::drain() {
  if (!services_.stop.close_to_locks({})) {
    log_line(LogLevel::kInfo, "stopping once gRPC clients have unlocked, in ",
             format_duration(kUnlockTime), " at most");
    if (!services_.stop.close_to_locks(kUnlockTime))
      log_line(
          LogLevel::kWarning,
          "revokes the locks that gRPC clients still hold, which tears what they were writing");
  }
  services_.stop.close_to_calls([this] { services_.store.registry().interrupt_waits(); });
}

void RpcServer::stop(const std::function<void()>& disconnect) {
  std::promise<void> stopped;
  const std::jthread watchdog([&disconnect, done = stopped.get_future()] {
    if (done.wait_for(2 * kGoodbyeTime) == std::future_status::timeout) disconnect();
  });
  const auto deadline = std::chrono::system_clock::now() + kGoodbyeTime;
  for (const Server& each : servers_) each.server->Shutdown(deadline);
  stopped.set_value();
}

}  // namespace tensord::server
