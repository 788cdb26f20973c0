// For the Python package, whose follow() returns before the first pull.
#pragma once

#include <tensord/store.h>

namespace tensord::internal {

// Throws what Store::follow() would for these arguments before it connects.
TENSORD_API void check_pull(const Store& store, std::string_view name, std::string_view from,
                            const PullOptions& options);

}  // namespace tensord::internal
