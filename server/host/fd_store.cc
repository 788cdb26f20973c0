#include "server/host/fd_store.h"

#include <systemd/sd-daemon.h>

#include <cstdlib>

#include "core/fail.h"
#include "server/host/log.h"

namespace tensord::server {

std::unordered_map<std::string, Fd> take_stored_descriptors() {
  char** names = nullptr;
  const int count = sd_listen_fds_with_names(0, &names);
  std::unordered_map<std::string, Fd> descriptors;
  for (int i = 0; i < count; ++i) {
    descriptors.emplace(names[i], Fd(SD_LISTEN_FDS_START + i));
    std::free(names[i]);
  }
  std::free(static_cast<void*>(names));
  return descriptors;
}

void store_descriptor(const std::string& name, int fd) {
  // Unpolled, since systemd drops a descriptor that reports an error, as a driver's may.
  const int result =
      sd_pid_notify_with_fds(0, 0, ("FDSTORE=1\nFDPOLL=0\nFDNAME=" + name).c_str(), &fd, 1);
  if (result < 0)
    log_line(LogLevel::kWarning, os_error(-result, "systemd will not keep " + name).what());
}

void forget_descriptor(const std::string& name) {
  sd_notify(0, ("FDSTOREREMOVE=1\nFDNAME=" + name).c_str());
}

}  // namespace tensord::server
