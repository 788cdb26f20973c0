#include "server/host/supervisor.h"

#include <systemd/sd-daemon.h>

namespace tensord::server {

void notify_ready(const std::string& status) {
  sd_notify(0, ("READY=1\nSTATUS=" + status).c_str());
}

void notify_stopping() { sd_notify(0, "STOPPING=1"); }

Timeout watchdog_interval() {
  std::uint64_t micros = 0;
  return sd_watchdog_enabled(0, &micros) > 0
             ? Timeout(std::chrono::duration<std::uint64_t, std::micro>(micros / 3))
             : kForever;
}

void feed_watchdog() { sd_notify(0, "WATCHDOG=1"); }

}  // namespace tensord::server
