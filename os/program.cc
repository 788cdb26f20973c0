#include "os/program.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "core/fail.h"
#include "os/file.h"
#include "os/fork.h"

namespace tensord {
namespace {

// Returns the read end of the captured stream.
Fd spawn(std::vector<std::string>& command, Capture capture, pid_t& pid) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);

  // A child forked meanwhile would hold the write end open, and we would never see end-of-file.
  const std::lock_guard no_fork(fork_mutex());
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_os("cannot run ", quote(command[0]));
  Fd read_end(ends[0]);
  const Fd write_end(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, write_end.get(),
                                   capture == Capture::kOutput ? STDOUT_FILENO : STDERR_FILENO);
  if (capture == Capture::kErrors) {
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  }
  const int error = posix_spawnp(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw os_error(error, "cannot run " + quote(command[0]));
  return read_end;
}

}  // namespace

ProgramRun run_program(std::vector<std::string> command, Capture capture,
                       const Deadline& deadline) {
  ProgramRun run;
  const Fd stream = spawn(command, capture, run.pid);
  ssize_t count = -1;
  for (std::array<char, 512> buffer{};
       count != 0 && wait_for_events(stream.get(), POLLIN, deadline);) {
    count = read(stream.get(), buffer.data(), buffer.size());
    if (count > 0) run.text.append(buffer.data(), static_cast<std::size_t>(count));
  }
  int status = 0;  // It stays so where SIGCHLD is ignored, and the kernel keeps no status.
  pid_t ended = 0;
  while ((ended = waitpid(run.pid, &status, count == 0 ? 0 : WNOHANG)) < 0 && errno == EINTR) {
  }
  if (ended != 0) run.status = status;
  return run;
}

std::string pid_namespace() {
  std::error_code unknown;
  return std::filesystem::read_symlink("/proc/self/ns/pid", unknown);
}

}  // namespace tensord
