// Keeping a running daemon's files in place, since cleaners of /tmp and /dev/shm remove them. The
// catalog looks after its own.
#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "server/daemon.h"

namespace tensord::server {

// Makes the file the standard error. Its earlier lines stay, unless they are many.
void log_to_file(const std::string& path);

// Not thread-safe.
class Upkeep {
 public:
  static constexpr std::chrono::seconds kInterval{1};

  // `listen` makes both sockets. It is called now, and whenever one has been removed.
  Upkeep(Instance& instance, const DaemonOptions& options, std::function<void()> listen);

  // Puts back what it can, and logs the rest. False, for good, if another daemon has taken over.
  bool restore();

  // The daemon is stopping on purpose, so clients must not start it again. Returns as restore().
  bool end();

 private:
  void restore_state_files();
  void restore_socket_files();
  void attempt(void (Upkeep::*step)(), std::string& last_failure);

  Instance& instance_;
  const std::function<void()> listen_;
  const std::string restart_path_;
  std::string restart_note_;  // Empty unless a client has started this daemon.
  bool is_superseded_ = false;
  // So that the log has each only once.
  std::string state_failure_;
  std::string socket_failure_;
};

}  // namespace tensord::server
