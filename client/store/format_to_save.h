// For the Python package, which writes some of the formats itself.
#pragma once

#include <tensord/export.h>

#include <string>
#include <string_view>

namespace tensord::internal {

// The name of the one that Store::save() would choose.
TENSORD_API std::string_view format_to_save(const std::string& path, const std::string& format);

}  // namespace tensord::internal
