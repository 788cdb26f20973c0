// What takes the memory, and who holds the locks.
#pragma once

#include "cli/commands.h"

namespace tensord::cli {

void run_top(const Invocation& call);

}  // namespace tensord::cli
