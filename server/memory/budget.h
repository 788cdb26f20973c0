// How much memory the daemon may hand out.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tensord::server {

struct MachineLimits {
  std::uint64_t tmpfs_bytes = 0;
  std::uint64_t memory_bytes = 0;  // The least of RAM and the limits of our cgroup and its parents.
};

// Reads /proc and /sys under `root`.
MachineLimits read_machine_limits(const std::string& root = "");

// By default three quarters of the tighter limit. A requested budget is lowered if it would let
// the daemon be killed for memory, since the pages that it allocates are charged to it.
std::uint64_t choose_budget(std::optional<std::uint64_t> requested, const MachineLimits& limits);

// What the tmpfs can still give to segments. A little is kept back, so that the catalog can record
// the deletions that make room.
std::uint64_t tmpfs_room();

}  // namespace tensord::server
