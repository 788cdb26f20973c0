// For the Python package and tensorctl, which look at a few names in a store that may have
// millions.
#pragma once

#include <tensord/store.h>

namespace tensord::internal {

// The start of Store::list(), in one call. The limit is from 1 to 2,000.
TENSORD_API std::vector<Entry> list_first(const Store& store, std::string_view prefix,
                                          std::uint32_t limit);

}  // namespace tensord::internal
