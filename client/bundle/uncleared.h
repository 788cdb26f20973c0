// For the Python package, where it knows that every element will be written.
#pragma once

#include <tensord/store.h>

namespace tensord::internal {

// As Store::stage(), but the members may hold anything, which saves a pass over warm memory.
TENSORD_API StagedBundle stage_uncleared(const Store& store, std::string_view name,
                                         const std::vector<MemberSpec>& members,
                                         const StageOptions& options);

// Likewise, an unnamed tensor of that many bytes on the host.
TENSORD_API Tensor uncleared_bytes(const Store& store, std::int64_t size);

}  // namespace tensord::internal
