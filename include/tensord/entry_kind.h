#pragma once

#include <tensord/export.h>

#include <string_view>

namespace tensord {

// What a name stands for. The numbers are stored in the catalog, and sent in the protocol.
enum class EntryKind { kTensor = 1, kBundle = 2, kChannel = 3, kTable = 4 };

TENSORD_API std::string_view to_string(EntryKind kind) noexcept;

}  // namespace tensord
