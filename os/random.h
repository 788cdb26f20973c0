#pragma once

#include <cstdint>

namespace tensord {

// From the kernel on every call: unguessable, and different in a forked child.
std::uint64_t random_u64();

// For a generator of pseudo-random numbers, and much cheaper. It differs on every call, in every
// thread and in a forked child, but one tells the next.
std::uint64_t random_seed();

}  // namespace tensord
