// systemd's store of descriptors, which keeps a GPU's memory from one daemon for the next. Without
// systemd it keeps nothing.
#pragma once

#include <string>
#include <unordered_map>

#include "os/file.h"

namespace tensord::server {

// What the service manager has passed to this process, by name. Call it once.
std::unordered_map<std::string, Fd> take_stored_descriptors();

// Best effort, both.
void store_descriptor(const std::string& name, int fd);
void forget_descriptor(const std::string& name);

}  // namespace tensord::server
