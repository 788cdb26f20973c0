#include "client/store/launcher.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <optional>
#include <sstream>
#include <thread>

#include "core/fail.h"
#include "os/file_lock.h"
#include "os/program.h"
#include "os/socket.h"
#include "os/socket_choice.h"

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
void launch(const std::string& socket, const std::vector<std::string>& arguments,
            const Deadline& deadline) {
  std::vector<std::string> command = {daemon_program(), "--detach", "--socket", socket};
  command.insert(command.end(), arguments.begin(), arguments.end());
  ProgramRun run;
  try {
    run = run_program(command, Capture::kErrors, deadline);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kOutOfMemory) throw;
    fail(ErrorCode::kUnavailable, error.what(),
         "; install tensord, or set TENSORD_DAEMON to its path");
  }
  // The dynamic loader may warn too, so only the daemon's own word is a failure.
  const std::string& complaint = run.text;
  const std::size_t reason = complaint.find("tensord: ");
  if (reason == std::string::npos) return;
  const bool is_bad_setting = run.status && WIFEXITED(*run.status) && WEXITSTATUS(*run.status) == 2;
  fail(is_bad_setting ? ErrorCode::kInvalidArgument : ErrorCode::kUnavailable,
       "cannot start a daemon: ", complaint.substr(reason, complaint.find('\n', reason) - reason));
}

// Those of the daemon that has died, if this process may start it again.
std::optional<std::vector<std::string>> noted_arguments(const std::string& socket) {
  const std::string folder = state_folder_path(socket);
  if (!has_store(socket)) return std::nullopt;
  const Fd note = open_state_file(folder + kRestartFile);
  const Fd owner = open_state_file(folder + kOwnerFile);
  if (!note || (owner && !is_byte_locked(owner.get(), 0))) return std::nullopt;
  std::string text(1024, 0);
  text.resize(read_at(note.get(), std::as_writable_bytes(std::span(text)), 0));
  std::istringstream lines(text);
  // From another container, the daemon would not find its owner, and would end with that container.
  if (std::string line; !getline(lines, line) || line != pid_namespace()) return std::nullopt;
  std::vector<std::string> arguments;
  for (std::string line; getline(lines, line);) arguments.push_back(line);
  return arguments;
}

}  // namespace

bool is_daemon_expected(const std::string& socket) {
  // Only the lock file is for all to see, but it may be missing until the daemon has put it back.
  if (access(lock_file_path(socket).c_str(), F_OK) == 0 || has_store(socket)) return true;
  // The system's daemon may be yet to start, as during a boot.
  return socket == kSystemSocket && has_system_daemon() &&
         access(purge_note_path(socket).c_str(), F_OK) != 0;
}

bool restart_daemon(const std::string& socket, const Deadline& deadline) {
  if (is_daemon_running(socket)) return false;
  const auto arguments = noted_arguments(socket);
  if (arguments) launch(socket, *arguments, deadline);
  return arguments.has_value();
}

void ensure_daemon(const std::string& socket, const std::vector<std::string>& arguments) {
  const Deadline deadline(kStartTime);
  // The daemon that we lose a race to may be starting, or may be stopping.
  for (int attempt = 0; !connect_to(socket, SOCK_STREAM, deadline); ++attempt) {
    if (deadline.should_give_up()) {
      if (is_daemon_running(socket)) {
        fail(ErrorCode::kUnavailable, "a daemon has the store of ", quote(socket),
             ", but does not listen there; if it sees another /tmp than this process, as under "
             "PrivateTmp or in a container, give both a socket in a folder that they share");
      }
      fail(ErrorCode::kUnavailable, "the daemon did not start; see ", log_file_path(socket));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(std::min(20 * attempt, 500)));
    launch(socket, noted_arguments(socket).value_or(arguments), deadline);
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
