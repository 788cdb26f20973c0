// Where storages go: a bundle's share a segment, a large tensor has its own, and small tensors are
// packed into slabs. A process runs out of mappings long before it runs out of memory, and a GPU
// hands out nothing under 2 MiB.
#pragma once

#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "core/cast.h"
#include "server/memory/segment_table.h"

namespace tensord::server {

struct Allocation {
  SegmentTable::Lease lease;
  std::vector<Storage> storages;
};

// What new storages hold: one element repeated, or anything at all.
struct Filling {
  static Filling zeros() { return {Element{}, 1}; }
  static Filling any() { return {Element{}, 0}; }

  Element element;
  std::size_t element_bytes;
};

// Thread-safe.
class Allocator {
 public:
  Allocator(SegmentTable& table, const SegmentFiles& files, const GpuMemory& gpus)
      : table_(table), files_(files), gpus_(gpus) {}

  Allocation for_named_tensor(const MemorySpace& space, std::uint64_t bytes,
                              const Filling& filling);

  // Unnamed tensors never share a slab with named ones, nor with another client's: `slab` is the
  // one that this client used last.
  Allocation for_unnamed_tensor(const MemorySpace& space, std::uint64_t bytes,
                                const Filling& filling, shm::SegmentId slab);

  Allocation for_bundle(const MemorySpace& space, std::span<const std::uint64_t> sizes,
                        const Filling& filling);

  // Zeros, for what shm::plan_channel() has made.
  SegmentTable::Lease for_channel(const Contents& channel);

 private:
  Allocation dedicated(const MemorySpace& space, SegmentKind kind,
                       std::span<const std::uint64_t> sizes, const Filling& filling);
  SegmentTable::Carved packed(const MemorySpace& space, SegmentKind kind, shm::SegmentId slab,
                              std::uint64_t bytes);
  Allocation filled(SegmentTable::Carved carved, const Filling& filling);
  void fill(const SegmentRecord& segment, const Storage& range, const Filling& filling,
            bool is_zeroed) const;

  struct NamedSlab {
    std::mutex mutex;
    shm::SegmentId id = 0;
  };

  SegmentTable& table_;
  const SegmentFiles& files_;
  const GpuMemory& gpus_;
  std::mutex mutex_;
  std::map<MemorySpace, NamedSlab>
      named_slabs_;  // Each has a mutex, so a slow GPU holds up no other memory space.
};

}  // namespace tensord::server
