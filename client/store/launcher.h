// Starting daemons.
#pragma once

#include <string>
#include <vector>

#include "os/deadline.h"

namespace tensord::client {

// Returns once a daemon listens on the socket: one that was there first, or a detached one. That
// has the extra arguments of the one that has died there, or else these. The program is
// $TENSORD_DAEMON, else the one installed with this library, else "tensord" on the PATH.
void ensure_daemon(const std::string& socket, const std::vector<std::string>& arguments);

// Whether a daemon has served the socket, or it is the system's, and it has not been purged.
bool is_daemon_expected(const std::string& socket);

// Starts a daemon again, as it was, if a client of this user started it and it has died without
// being told to stop. False if there is no such daemon, or it was a dead process's temporary one.
bool restart_daemon(const std::string& socket, const Deadline& deadline);

// A new private folder whose path is short enough for sockets.
std::string make_socket_folder();

}  // namespace tensord::client
