// Running another program, and reading what it prints.
#pragma once

#include <sys/types.h>
#include <tensord/export.h>

#include <optional>
#include <string>
#include <vector>

#include "os/deadline.h"

namespace tensord {

enum class Capture {
  kOutput,  // Its standard output. It shares our input and our standard error.
  kErrors,  // Its standard error. Its input and output are /dev/null.
};

struct ProgramRun {
  pid_t pid = 0;
  std::string text;
  std::optional<int> status{};  // As from waitpid(). Nothing if it is still running.
};

// Starts a program from the PATH, reads the captured stream to its end, and waits for the program
// to exit. If the deadline passes or the thread is interrupted first, the program is left running.
// Throws if it cannot be started. Exported for tensorctl.
TENSORD_API ProgramRun run_program(std::vector<std::string> command, Capture capture,
                                   const Deadline& deadline);

// Pids mean the same to two processes for which this is the same. Empty if it is unknown.
std::string pid_namespace();

}  // namespace tensord
