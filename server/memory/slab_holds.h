// The daemon's side of shm/holds.h: reading who holds what in a sparse slab's file.
#pragma once

#include <bit>
#include <bitset>
#include <vector>

#include "shm/holds.h"

namespace tensord::server {

using SlabBits = std::bitset<shm::kSparseLocks>;

inline SlabBits bits_from(const shm::HoldBits& words) { return std::bit_cast<SlabBits>(words); }

struct SlabHolds {
  shm::HoldMarks marks;
  std::vector<std::pair<std::uint32_t, SlabBits>> by_pid;
  SlabBits any;
  bool is_held_whole = false;  // By another description than the one that was read.
};

// It sees every bit that was set before a client could see what we have written to the file.
SlabHolds read_holds(int fd, const shm::Header& header);

// If the segment is a sparse slab that its mappers hold nothing of, this makes them map it anew
// before they hold anything, and returns true. Nobody may be handed a descriptor meanwhile.
bool void_idle_mappings(int fd, const shm::Header& header);

}  // namespace tensord::server
