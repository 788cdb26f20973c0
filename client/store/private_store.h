// Tensors, bundles and tables in this process's own memory, for values that come from a pickle.
// They work as any other but need no daemon, and what is computed from them is there too. This is
// exported for the Python package, and is no part of the public interface.
#pragma once

#include <tensord/store.h>

#include <span>

namespace tensord::internal {

using Bytes = std::span<const std::byte>;

// Each makes a read-only copy. The socket of its store() is empty.
TENSORD_API Tensor private_tensor(Bytes storage, const Placement& placement);
TENSORD_API Bundle private_bundle(std::string_view name, std::uint64_t version,
                                  std::span<const Bytes> storages,
                                  const std::vector<PlacedMember>& members, Metadata metadata);
// With a capacity of 0 it is no ring.
TENSORD_API Table private_table(std::string_view name, const Batch& rows, std::uint64_t capacity);

}  // namespace tensord::internal
