#include "server/config/default_folders.h"

#include <pwd.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

namespace tensord::server {
namespace {

// Empty unless it is an absolute path.
std::string folder_in(const char* variable) {
  const char* const value = secure_getenv(variable);
  return value != nullptr && value[0] == '/' ? value : "";
}

std::string home_folder() {
  if (std::string home = folder_in("HOME"); !home.empty()) return home;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads yet
  const passwd* const user = getpwuid(geteuid());
  return user != nullptr && user->pw_dir[0] == '/' ? user->pw_dir : "";
}

}  // namespace

std::string users_data_folder() {
  std::filesystem::path state = folder_in("XDG_STATE_HOME");
  if (state.empty()) state = std::filesystem::path(home_folder()) / ".local/state";
  utsname machine{};
  if (state.is_relative() || uname(&machine) != 0) return "";
  return state / "tensord" / machine.nodename;
}

std::string services_data_folder() {
  const std::string folders = folder_in("STATE_DIRECTORY");
  return folders.substr(0, folders.find(':'));
}

}  // namespace tensord::server
