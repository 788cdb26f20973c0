// The daemon from start to stop.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>

#include "server/config/limits.h"
#include "server/config/tcp_options.h"
#include "server/disk/data_folder.h"
#include "server/host/instance.h"
#include "server/memory/gpu_memory.h"

namespace tensord::server {

struct DaemonOptions {
  std::optional<std::uint64_t> memory_limit;
  DataFolderOptions data;
  GpuOptions gpu;
  Limits limits;
  std::optional<TcpOptions> tcp;
  std::optional<Endpoint> metrics;
  // A temporary daemon ignores signals, and stops and purges when this process ends.
  std::optional<pid_t> owner;
  // A client has started it. It logs to a file, and clients start it again if it dies.
  bool is_detached = false;
};

// Serves until SIGTERM, SIGINT or a Shutdown call. Calls `on_ready` once clients can connect. The
// process must have no other thread yet.
void run_daemon(Instance& instance, const DaemonOptions& options,
                const std::function<void()>& on_ready);

}  // namespace tensord::server
