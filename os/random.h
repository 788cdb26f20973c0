#pragma once

#include <cstdint>

namespace tensord {

// From the kernel on every call: unguessable, and different in a forked child.
std::uint64_t random_u64();

}  // namespace tensord
