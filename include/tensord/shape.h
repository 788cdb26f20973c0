#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tensord {

using Shape = std::vector<std::int64_t>;
using Strides = std::vector<std::int64_t>;  // In elements.

inline constexpr std::size_t kMaxRank = 32;

}  // namespace tensord
