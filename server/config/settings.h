// Everything that an operator can set. Each setting is both a flag and a key of the configuration
// file.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/daemon.h"

namespace tensord::server {

struct Settings {
  // Checks how they fit together, and completes `daemon`.
  void finish();

  std::string socket;
  std::optional<gid_t> group;
  std::string log_level = "info";
  std::optional<Endpoint> listen;
  TcpOptions tcp;
  DaemonOptions daemon;
};

struct Setting {
  // What the file may give. On the command line all but a switch are text.
  enum class Type { kText, kPath, kTextOrInteger, kInteger, kSwitch };

  std::string flag;  // Without the dashes. With underscores it is the key.
  Type type;
  std::string value_name;
  std::string heading;
  std::string help;
  // Throws if the value is bad. A switch gets "true" or "false".
  void (*apply)(Settings&, const std::string&);
};

const std::vector<Setting>& all_settings();

}  // namespace tensord::server
