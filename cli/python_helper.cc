#include "cli/python_helper.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <stdexcept>

namespace tensord::cli {
namespace {

// The current folder, which holds whatever came with the checkpoint, is taken off the path first.
constexpr const char* kProgram = R"(
import sys
if not sys.path[0]: del sys.path[0]
try: from tensord._checkpoints import main
except ImportError: sys.exit(3)
main(*sys.argv[1:]))";

constexpr int kNotInstalled = 3;

}  // namespace

std::string run_python_helper(const std::vector<std::string>& arguments) {
  const char* const chosen = secure_getenv("TENSORD_PYTHON");
  std::vector<const char*> argv = {chosen != nullptr ? chosen : "python3", "-c", kProgram};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  argv.push_back(nullptr);

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot create a pipe");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t pid = 0;
  const bool started =
      posix_spawnp(&pid, argv[0], &actions, nullptr, const_cast<char**>(argv.data()), environ) == 0;
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string output;
  std::array<char, 512> buffer{};
  for (ssize_t count = 0; (count = read(ends[0], buffer.data(), buffer.size())) > 0;)
    output.append(buffer.data(), static_cast<std::size_t>(count));
  close(ends[0]);

  int status = 0;
  if (started) waitpid(pid, &status, 0);
  if (!started || (WIFEXITED(status) && WEXITSTATUS(status) == kNotInstalled)) {
    throw std::runtime_error(
        std::string(
            "PyTorch's checkpoints need the Python packages tensord and torch; install them for ") +
        argv[0] + ", or set TENSORD_PYTHON to a Python that has them");
  }
  if (status != 0) throw std::runtime_error(output.empty() ? "the Python helper failed" : output);
  return output;
}

}  // namespace tensord::cli
