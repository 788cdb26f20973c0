#include "server/rpc/grpc_setup.h"

#ifdef TENSORD_GRPC_IS_RECENT
#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink_registry.h>
#else
#include <grpc/support/log.h>
#endif

#include <absl/synchronization/mutex.h>
#include <grpcpp/server_builder.h>

#include <cstdlib>

#include "core/text.h"
#include "server/host/log.h"

namespace tensord::server {
namespace {

void log_for_grpc(std::string_view message) {
  log_line(LogLevel::kDebug, "gRPC: ", quote(message));
}

}  // namespace

void set_up_grpc() {
  // Debian's Abseil would otherwise check the order of gRPC's mutexes at every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef TENSORD_GRPC_IS_RECENT
  struct Sink : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      log_for_grpc({entry.text_message().data(), entry.text_message().size()});
    }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new Sink());  // gRPC's threads log until the process ends.

  // Its newer sockets give every local peer the same name. The older ones give the descriptor, by
  // which a call knows its connection and its client's pid.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads yet
  setenv("GRPC_EXPERIMENTS", "-event_engine_for_all_other_endpoints", 1);
#else
  gpr_set_log_function([](gpr_log_func_args* entry) { log_for_grpc(entry->message); });
#endif
}

Acceptor add_acceptor(grpc::ServerBuilder& builder,
                      std::shared_ptr<grpc::ServerCredentials> credentials) {
#ifdef TENSORD_GRPC_IS_RECENT  // Where the other way still exists, but never answers.
  std::unique_ptr<grpc::experimental::PassiveListener> listener;
  builder.experimental().AddPassiveListener(std::move(credentials), listener);
  return [listener = std::shared_ptr(std::move(listener))](Fd connection) {
    const absl::Status status = listener->AcceptConnectedFd(connection.release());
    if (!status.ok()) log_for_grpc(status.ToString());
  };
#else
  const std::shared_ptr acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
  return [acceptor](Fd connection) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
    parameters.fd = connection.release();
    acceptor->HandleNewConnection(&parameters);
  };
#endif
}

}  // namespace tensord::server
