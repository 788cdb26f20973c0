// The daemon from start to stop.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>

#include "server/config/limits.h"
#include "server/config/tcp_options.h"
#include "server/host/instance.h"
#include "server/memory/gpu_memory.h"

namespace tensord::server {

struct DaemonOptions {
  std::optional<std::uint64_t> memory_limit;
  GpuOptions gpu;
  Limits limits;
  std::optional<TcpOptions> tcp;
  std::optional<Endpoint> metrics;
  // A temporary daemon stops when this process ends, and purges however it stops.
  std::optional<pid_t> owner;
};

// Serves until SIGTERM, SIGINT or a Shutdown call. Calls `on_ready` once clients can connect. The
// process must have no other thread yet.
void run_daemon(const Instance& instance, const DaemonOptions& options,
                const std::function<void()>& on_ready);

}  // namespace tensord::server
