// For the Python package, which reads a bundle's text without making what C++ would keep of it. The
// views last as long as the bundle.
#pragma once

#include <tensord/bundle.h>

namespace tensord::internal {

TENSORD_API std::string_view key_at(const Bundle& bundle, std::size_t position);

// The entries whose keys have the prefix, in order.
TENSORD_API std::vector<std::pair<std::string_view, std::string_view>> metadata_views(
    const Bundle& bundle, std::string_view prefix);

}  // namespace tensord::internal
