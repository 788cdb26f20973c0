// For the Python package, which goes through a bundle's keys without making its tensors.
#pragma once

#include <tensord/bundle.h>

namespace tensord::internal {

// It lasts as long as the bundle.
TENSORD_API std::string_view key_at(const Bundle& bundle, std::size_t position);

}  // namespace tensord::internal
