#pragma once

#include <cstdint>

namespace tensord::client {

// Unlike fork_generation(), it rises in the parent too. Call it with fork_mutex() held.
std::uint64_t fork_count() noexcept;

}  // namespace tensord::client
