// A slab is a segment that small tensors share. A process runs out of mappings long before it runs
// out of memory, and a GPU hands out nothing under 2 MiB.
#pragma once

#include "server/catalog/records.h"
#include "shm/holds.h"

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

// Slabs in host memory are sparse if their creator says what it holds: see sparse_slab.h. The
// others are dense, and are freed only as a whole. The catalog tells them apart by their size.
inline constexpr std::uint64_t kSparseDataBytes = 32 << 20;

inline bool is_sparse(const SegmentRecord& record) {
  return record.is_slab() && record.header.lock_count == shm::kSparseLocks &&
         record.header.data_bytes == kSparseDataBytes;
}

// The header and the reader records, which a sparse slab always has.
inline std::uint64_t sparse_head_bytes() { return round_up(shm::kLocksOffset, page_bytes()); }

// How much of a dense slab has been handed out. It never goes back, so an old view shows no new
// tensor.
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
