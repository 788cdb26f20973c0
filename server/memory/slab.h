// A slab is a segment that small tensors share. A process runs out of mappings long before it runs
// out of memory, and a GPU hands out nothing under 2 MiB.
#pragma once

#include "server/catalog/records.h"

namespace tensord::server {

struct Packing {
  std::uint64_t largest_packed;
  std::uint64_t smallest_slab;
  std::uint64_t largest_slab;
  std::uint64_t bytes_per_lock;
  std::uint64_t alignment;
};

inline constexpr Packing kHostPacking{256 << 10, 64 << 10, 2 << 20, 512, kStorageAlignment};
inline constexpr Packing kGpuPacking{4 << 20, 2 << 20, 32 << 20, 2048, kGpuAlignment};

// How much of a slab has been handed out. It never goes back, so an old view shows no new tensor.
struct SlabCursor {
  // Nothing if there is no room.
  std::optional<Storage> advance(const SegmentRecord& slab, std::uint64_t size) {
    if (locks == slab.header.lock_count || size > slab.data_bytes() - bytes) return std::nullopt;
    const Storage storage{locks++, bytes, size};
    bytes += round_up(size, slab.alignment());
    return storage;
  }

  std::uint32_t locks = 0;
  std::uint64_t bytes = 0;
};

}  // namespace tensord::server
