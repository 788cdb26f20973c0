#include "cli/python_helper.h"

#include <sys/wait.h>
#include <tensord/error.h>

#include <csignal>
#include <cstdlib>
#include <stdexcept>

#include "cli/deferred_stop.h"
#include "os/program.h"

namespace tensord::cli {
namespace {

// The current folder, which holds whatever came with the checkpoint, is taken off the path first.
// Ctrl-C ends it as it ends us: at once, and without a traceback.
constexpr const char* kProgram = R"(
import sys
if not sys.path[0]: del sys.path[0]
import signal
if signal.getsignal(signal.SIGINT) != signal.SIG_IGN: signal.signal(signal.SIGINT, signal.SIG_DFL)
try: from tensord._tensorctl import main
except ImportError: sys.exit(3)
main(*sys.argv[1:]))";

constexpr int kNotInstalled = 3;

}  // namespace

std::string run_python_helper(const std::vector<std::string>& arguments) {
  const char* const chosen = secure_getenv("TENSORD_PYTHON");
  std::vector<std::string> command = {chosen != nullptr ? chosen : "python3", "-c", kProgram};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const std::string remedy =
      "this file needs the Python package tensord, with torch for PyTorch's checkpoints or pyarrow "
      "for tables; install them for " +
      command[0] + ", or set TENSORD_PYTHON to a Python that has them";

  const DeferredStop stop;
  ProgramRun run;
  try {
    run = run_program(command, Capture::kOutput, Deadline(kForever));
  } catch (const Error& error) {
    throw std::runtime_error(error.what() + ("; " + remedy));
  }
  if (!run.status) {
    // We have been told to stop. Left alone, it would replace the name or the file after our death.
    kill(run.pid, DeferredStop::signal());
    waitpid(run.pid, nullptr, 0);
    throw std::runtime_error("interrupted");
  }
  if (WIFEXITED(*run.status) && WEXITSTATUS(*run.status) == kNotInstalled)
    throw std::runtime_error(remedy);
  if (*run.status != 0)
    throw std::runtime_error(run.text.empty() ? "the Python helper failed" : run.text);
  return run.text;
}

}  // namespace tensord::cli
