// Starting daemons.
#pragma once

#include <string>
#include <vector>

#include "os/deadline.h"

namespace tensord::client {

// Returns once a daemon listens on the socket: a detached one started with these extra arguments,
// or one that was there first. The program is $TENSORD_DAEMON, else the one installed with this
// library, else "tensord" on the PATH.
void ensure_daemon(const std::string& socket, const std::vector<std::string>& arguments);

// A new private folder whose path is short enough for sockets.
std::string make_socket_folder();

}  // namespace tensord::client
