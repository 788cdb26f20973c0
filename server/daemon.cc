#include "server/daemon.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "core/fail.h"
#include "server/budget.h"
#include "server/rpc_server.h"
#include "server/socket_server.h"

namespace tensord::server {
namespace {

// Threads inherit the mask, so from here on these signals arrive only through the descriptor.
Fd catch_stop_signals() {
  for (const int harmless : {SIGPIPE, SIGXFSZ}) std::signal(harmless, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int stop : {SIGTERM, SIGINT}) sigaddset(&signals, stop);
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
    spdlog::warn("lowered --memory-limit to {}, since this process may use only {}",
                 format_bytes(budget), format_bytes(limits.memory_bytes));
  }
  if (budget > limits.tmpfs_bytes) {
    spdlog::warn("{} holds only {}, which is less than --memory-limit", kShmFolder,
                 format_bytes(limits.tmpfs_bytes));
  }
  return budget;
}

// Returns whether a purge was asked for.
bool serve(const Instance& instance, const DaemonOptions& options,
           const std::function<void()>& on_ready) {
  const Fd signals = catch_stop_signals();
  const Fd owner(options.owner ? static_cast<int>(syscall(SYS_pidfd_open, *options.owner, 0)) : -1);
  if (options.owner && !owner) fail_os("cannot watch process ", *options.owner);
  allow_all_descriptors();

  std::atomic<bool> purge{false};
  const std::uint64_t budget = budget_for(options.memory_limit);
  Store store(instance, budget, options.gpu, options.limits);
  {
    RpcServer rpc(store, options.limits, [&purge](bool with_purge) {
      if (with_purge) purge = true;
      kill(getpid(), SIGTERM);
    });
    SocketServer sockets(instance, store, options.limits,
                         [&rpc](Fd connection) { rpc.serve(std::move(connection)); });
    const Registry::Counts counts = store.registry().counts();
    spdlog::info("tensord {} serves {} tensors, {} bundles and {} channels on {}, within {}",
                 TENSORD_VERSION, counts.tensors, counts.bundles, counts.channels,
                 instance.socket(), format_bytes(budget));
    on_ready();

    std::array<pollfd, 2> stops = {{{signals.get(), POLLIN, 0}, {owner.get(), POLLIN, 0}}};
    while (poll(stops.data(), stops.size(), -1) <= 0) {
    }
    rpc.drain();
    sockets.stop();
    rpc.stop([&sockets] { sockets.disconnect_all(); });
  }
  return purge;
}

}  // namespace

void run_daemon(const Instance& instance, const DaemonOptions& options,
                const std::function<void()>& on_ready) {
  if (!serve(instance, options, on_ready) && !options.owner) {
    spdlog::info("stopped; the tensors are kept for the next start");
    return;
  }
  instance.purge();
  if (options.owner) rmdir(std::filesystem::path(instance.socket()).parent_path().c_str());
  spdlog::info("stopped and purged");
}

}  // namespace tensord::server
