// Handing PyTorch's checkpoints to the Python package.
#pragma once

#include <string>
#include <vector>

namespace tensord::cli {

// Runs tensord._tensorctl with these arguments, in $TENSORD_PYTHON or else python3. Returns what
// it printed, and throws with its reason if it fails. A signal that stops us stops it first.
std::string run_python_helper(const std::vector<std::string>& arguments);

}  // namespace tensord::cli
