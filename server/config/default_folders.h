// Where the data folder is without --data-dir. Both are empty if there is no such place.
#pragma once

#include <string>

namespace tensord::server {

// $XDG_STATE_HOME, or else ~/.local/state, and there tensord/HOSTNAME: the machines of a cluster
// often share the home folder.
std::string users_data_folder();

// $STATE_DIRECTORY, which systemd sets for a unit that has a StateDirectory.
std::string services_data_folder();

}  // namespace tensord::server
