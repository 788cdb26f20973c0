// For the Python package, whose state() gives a bundle's values in the process's own memory.
#pragma once

#include <tensord/bundle.h>

namespace tensord::internal {

// For each member, the start of a copy of its storage, which tied members share. Each copy is freed
// on its own. The bundle must be in host memory, and the caller holds its locks.
TENSORD_API std::vector<std::shared_ptr<std::byte>> private_copies(const Bundle& bundle);

}  // namespace tensord::internal
