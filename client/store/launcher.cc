#include "client/store/launcher.h"

#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "core/fail.h"
#include "os/program.h"
#include "os/socket.h"

namespace tensord::client {
namespace {

constexpr std::chrono::seconds kStartTime{30};

std::string daemon_program() {
  if (const char* const chosen = secure_getenv("TENSORD_DAEMON"); chosen != nullptr && *chosen != 0)
    return chosen;
  Dl_info library{};
  if (dladdr(&kStartTime, &library) != 0 && library.dli_fname != nullptr) {
    std::error_code error;
    const auto folder = std::filesystem::canonical(library.dli_fname, error).parent_path();
    const auto beside = folder / TENSORD_BIN_FROM_LIB / "tensord";
    if (!error && access(beside.c_str(), X_OK) == 0) return beside.lexically_normal();
  }
  return "tensord";
}

// Runs `tensord --detach`, which closes its standard error when it is ready, has failed, or finds
// another daemon there. It writes to it only on failure.
void launch(const std::vector<std::string>& command, const Deadline& deadline) {
  std::string complaint;
  try {
    complaint = run_program(command, Capture::kErrors, deadline).text;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kOutOfMemory) throw;
    fail(ErrorCode::kUnavailable, error.what(),
         "; install tensord, or set TENSORD_DAEMON to its path");
  }
  // The dynamic loader may warn too, so only the daemon's own word is a failure.
  const std::size_t reason = complaint.find("tensord: ");
  if (reason == std::string::npos) return;
  fail(ErrorCode::kUnavailable,
       "cannot start a daemon: ", complaint.substr(reason, complaint.find('\n', reason) - reason));
}

}  // namespace

void ensure_daemon(const std::string& socket, const std::vector<std::string>& arguments) {
  const Deadline deadline(kStartTime);
  std::vector<std::string> command = {daemon_program(), "--detach", "--socket", socket};
  command.insert(command.end(), arguments.begin(), arguments.end());
  // The daemon that we lose a race to may be starting, or may be stopping.
  for (int attempt = 0; !connect_to(socket, SOCK_STREAM, deadline); ++attempt) {
    if (deadline.should_give_up()) {
      fail(ErrorCode::kUnavailable, "the daemon did not start; see ", log_file_path(socket));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(std::min(20 * attempt, 500)));
    launch(command, deadline);
  }
}

std::string make_socket_folder() {
  constexpr std::size_t kLongestParent = 60;
  const char* const variable = secure_getenv("TMPDIR");
  const std::string_view parent = variable != nullptr ? variable : "";
  std::string folder =
      str_cat(parent.starts_with('/') && parent.size() <= kLongestParent ? parent : "/tmp",
              "/tensord-XXXXXX");
  if (mkdtemp(folder.data()) == nullptr) fail_os("cannot create ", quote(folder));
  return folder;
}

}  // namespace tensord::client
