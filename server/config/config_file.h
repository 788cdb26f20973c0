#pragma once

#include "server/config/settings.h"

namespace tensord::server {

// Applies a TOML file, in which relative paths start at its folder. An error begins with
// "PATH:LINE". Returns the place of each setting that it gave, in that form, by flag.
std::map<std::string, std::string> apply_config_file(const std::string& path, Settings& settings);

}  // namespace tensord::server
