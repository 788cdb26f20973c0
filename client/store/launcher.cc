#include "client/store/launcher.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <thread>

#include "core/fail.h"
#include "os/fork.h"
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

// Returns the read end of the program's standard error.
Fd spawn(std::vector<std::string> command, pid_t& pid) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);

  // A child forked meanwhile would hold the write end open, and we would never see end-of-file.
  const std::lock_guard no_fork(fork_mutex());
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_os("cannot start a daemon");
  Fd read_end(ends[0]);
  const Fd write_end(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, write_end.get(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  const int error = posix_spawnp(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail(ErrorCode::kUnavailable, os_error(error, "cannot run " + quote(command[0])).what(),
         "; install tensord, or set TENSORD_DAEMON to its path");
  }
  return read_end;
}

// Runs `tensord --detach`, which closes its standard error when it is ready, has failed, or finds
// another daemon there. It writes to it only on failure.
void launch(const std::vector<std::string>& command, const Deadline& deadline) {
  pid_t pid = 0;
  const Fd errors = spawn(command, pid);
  std::string complaint;
  ssize_t count = -1;
  for (std::array<char, 512> buffer{};
       count != 0 && wait_for_events(errors.get(), POLLIN, deadline);) {
    count = read(errors.get(), buffer.data(), buffer.size());
    if (count > 0) complaint.append(buffer.data(), static_cast<std::size_t>(count));
  }
  while (waitpid(pid, nullptr, count == 0 ? 0 : WNOHANG) < 0 && errno == EINTR) {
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
