#include "server/daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "core/fail.h"
#include "os/socket.h"
#include "server/catalog/purge.h"
#include "server/host/log.h"
#include "server/host/socket_server.h"
#include "server/host/supervisor.h"
#include "server/host/upkeep.h"
#include "server/memory/budget.h"
#include "server/rpc/rpc_server.h"

namespace tensord::server {
namespace {

constexpr long kPidfdOpen = 434;  // The system call, on every architecture. Older headers lack it.

// Threads inherit the mask, so from here on these signals arrive only through the descriptor.
Fd catch_stop_signals(bool is_temporary) {
  for (const int harmless : {SIGPIPE, SIGXFSZ, SIGIO}) std::signal(harmless, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int stop : {SIGTERM, SIGINT}) sigaddset(&signals, stop);
  // A job's signals go to all its processes, and the owner may answer one by saving its tensors.
  if (is_temporary) {
    for (const int notice : {SIGHUP, SIGUSR1, SIGUSR2}) sigaddset(&signals, notice);
  }
  pthread_sigmask(SIG_SETMASK, &signals, nullptr);
  Fd fd(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!fd) fail_os("cannot catch signals");
  return fd;
}

// Each client takes two.
void allow_all_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::uint64_t budget_for(std::optional<std::uint64_t> requested) {
  const MachineLimits limits = read_machine_limits();
  const std::uint64_t budget = choose_budget(requested, limits);
  if (requested && budget < *requested) {
    log_line(LogLevel::kWarning, "lowered --memory-limit to ", format_bytes(budget),
             ", since this process may use only ", format_bytes(limits.memory_bytes));
  }
  if (budget > limits.tmpfs_bytes) {
    log_line(LogLevel::kWarning, kShmFolder, " holds only ", format_bytes(limits.tmpfs_bytes),
             ", which is less than --memory-limit");
  }
  return budget;
}

// Feeds the watchdog, but only through the thread and the mutexes that every client depends on.
void prove_alive(ServerState& store, SocketServer& sockets) {
  sockets.post([&store] {
    store.registry().counts();
    store.segments().data_bytes(0);
    feed_watchdog();
  });
}

// Returns whether one of the two became readable within the interval.
bool await_stop(const Fd& first, const Fd& second, Timeout interval) {
  const auto millis =
      std::chrono::ceil<std::chrono::milliseconds>(Deadline(interval).remaining(Upkeep::kInterval));
  std::array<pollfd, 2> stops = {{{first.get(), POLLIN, 0}, {second.get(), POLLIN, 0}}};
  return poll(stops.data(), stops.size(), static_cast<int>(millis.count())) > 0;
}

// Returns whether a purge was asked for.
bool serve(Instance& instance, const DaemonOptions& options,
           const std::function<void()>& on_ready) {
  const Fd signals = catch_stop_signals(options.owner.has_value());
  const Fd owner(options.owner ? static_cast<int>(syscall(kPidfdOpen, *options.owner, 0)) : -1);
  if (options.owner && !owner) fail_os("cannot watch process ", *options.owner);
  const Fd shutdown_call(eventfd(0, EFD_CLOEXEC));
  if (!shutdown_call) fail_os("cannot create an event");
  sweep_temporary_stores();
  allow_all_descriptors();
  std::optional<TcpOptions> tcp = options.tcp;
  Fd tcp_listener = tcp ? listen_on(tcp->endpoint) : Fd();

  std::atomic<bool> purge{false};
  const std::uint64_t budget = budget_for(options.memory_limit);
  ServerState store(instance, budget, options.gpu, options.limits, options.data);
  unlink(purge_note_path(instance.socket()).c_str());  // The catalog has its numbers now.
  const auto metrics =
      options.metrics ? std::make_unique<Metrics>(store, *options.metrics) : nullptr;
  Services services{store, metrics.get(), options.limits.data_calls, [&](bool with_purge) {
                      if (with_purge) purge = true;
                      eventfd_write(shutdown_call.get(), 1);
                    }};
  RpcServer rpc(services, options.limits, tcp);
  if (tcp)
    log_line(LogLevel::kInfo, "serves gRPC on ", tcp->endpoint.to_string(), ", ",
             tcp->tls_key.empty() ? "without" : "with", " TLS");
  if (metrics)
    log_line(LogLevel::kInfo, "serves metrics on http://", metrics->endpoint().to_string(),
             "/metrics");
  std::unique_ptr<SocketServer> sockets;
  Upkeep upkeep(instance, options, [&] {
    Fd tcp_copy(tcp ? fcntl(tcp_listener.get(), F_DUPFD_CLOEXEC, 0) : -1);
    if (tcp && !tcp_copy) fail_os("cannot listen on ", tcp->endpoint.to_string());
    sockets = std::make_unique<SocketServer>(
        instance, std::move(tcp_copy), store, options.limits,
        [&rpc](Fd connection, bool is_remote) { rpc.serve(std::move(connection), is_remote); });
  });
  const Registry::Counts counts = store.registry().counts();
  log_line(LogLevel::kInfo, "tensord ", TENSORD_VERSION, " serves ", counts.tensors, " tensors, ",
           counts.bundles, " bundles, ", counts.channels, " channels and ", counts.tables,
           " tables on ", quote(instance.socket()), ", within ", format_bytes(budget));
  notify_ready(str_cat("Serving on ", quote(instance.socket()), ", within ", format_bytes(budget)));
  on_ready();

  const Timeout watchdog = watchdog_interval();
  while (!await_stop(shutdown_call, owner ? owner : signals, watchdog) && upkeep.restore()) {
    if (!watchdog.is_forever()) prove_alive(store, *sockets);
  }
  const bool is_superseded = !upkeep.end();
  notify_stopping();
  store.disk().finish();  // While clients are still served, since it may take long.
  rpc.drain();
  sockets->stop();
  tcp_listener = Fd();
  rpc.stop([&sockets] { sockets->disconnect_all(); });
  store.disk().finish();
  if (is_superseded)
    fail(ErrorCode::kUnavailable, "its files were removed, and another daemon has taken its place");
  if (!purge && !options.owner) store.restorer().finish();
  return purge;
}

}  // namespace

void run_daemon(Instance& instance, const DaemonOptions& options,
                const std::function<void()>& on_ready) {
  if (!serve(instance, options, on_ready) && !options.owner) {
    log_line(LogLevel::kInfo, "stopped; the tensors are kept for the next start");
    return;
  }
  purge_store(instance, options.owner.has_value());
  if (options.owner) rmdir(std::filesystem::path(instance.socket()).parent_path().c_str());
  log_line(LogLevel::kInfo, "stopped and purged");
}

}  // namespace tensord::server
