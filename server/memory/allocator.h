// Where storages go: a bundle's share a segment, a large or atomic tensor has its own, and small
// tensors are packed into slabs.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "core/cast.h"
#include "server/memory/reclaimer.h"
#include "server/memory/table_regions.h"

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
  Allocator(Catalog& catalog, SegmentTable& table, Reclaimer& reclaimer, Budget& budget,
            const SegmentFiles& files, GpuMemory& gpus)
      : catalog_(catalog),
        table_(table),
        reclaimer_(reclaimer),
        budget_(budget),
        files_(files),
        gpus_(gpus) {}

  // For a tensor or a bundle, or without a kind for an unnamed tensor. Those never share a slab
  // with named ones, nor with another client's: `slab` is the one that this client used last.
  // Throws OutOfMemory with what is needed and what is free. If the client `tracks_holds`, a small
  // tensor goes into a sparse slab.
  Allocation allocate(std::optional<EntryKind> kind, const MemorySpace& space,
                      std::span<const std::uint64_t> sizes, const Filling& filling,
                      shm::SegmentId slab = 0, bool tracks_holds = false);

  // More small storages beside one in a sparse slab, as far as there is room without freeing any.
  std::vector<Storage> allocate_extras(const Allocation& beside,
                                       std::span<const std::uint64_t> sizes);

  // Zeros, for what shm::plan_channel() has made.
  SegmentTable::Lease allocate_channel(const Contents& channel);

  // An empty table. Only a ring has memory for its rows.
  SegmentTable::Lease allocate_table(const TableSpec& spec);

  // Gives each of a table's regions at least what is needed, and returns what they have.
  TableRegions::Sizes grow_table(const SegmentTable::Lease& lease,
                                 std::span<const std::uint64_t> needed);

  std::uint64_t limit_bytes() const noexcept { return budget_.limit_bytes(); }
  Reclaimer& reclaimer() const noexcept { return reclaimer_; }

 private:
  Allocation dedicated(const MemorySpace& space, SegmentKind kind,
                       std::span<const std::uint64_t> sizes, const Filling& filling);
  SegmentTable::Carved packed(const MemorySpace& space, SegmentKind kind, shm::SegmentId slab,
                              std::uint64_t bytes, bool is_sparse);
  SegmentTable::Carved packed_with_names(const MemorySpace& space, std::uint64_t bytes,
                                         bool is_sparse);
  std::optional<SegmentTable::Carved> carve(shm::SegmentId slab, const MemorySpace& space,
                                            SegmentKind kind, std::uint64_t bytes, bool is_sparse);
  SegmentTable::Lease create_dense_slab(const MemorySpace& space, SegmentKind kind,
                                        shm::SegmentId last, std::uint64_t bytes);
  SegmentTable::Lease create_segment(const MemorySpace& space, SegmentKind kind,
                                     std::uint32_t lock_count, std::uint64_t data_bytes,
                                     const Filling& filling);
  TableRegions::Sizes grow(const SegmentTable::Lease& lease, const TableRegions& regions,
                           std::span<const std::uint64_t> needed);
  GpuBuffer allocate_on_gpu(shm::SegmentId id, const MemorySpace& space, std::uint64_t bytes);
  void fill(const SegmentRecord& segment, const Storage& range, const Filling& filling,
            bool is_zeroed) const;

  // Each has a mutex, so that a slow GPU holds up no other space.
  struct NamedSlab {
    Mutex mutex;
    shm::SegmentId id TENSORD_GUARDED_BY(mutex) = 0;
  };
  using SlabClass = std::pair<MemorySpace, std::uint64_t>;  // With the size of its slabs, or 0.
  NamedSlab& named_slab(const SlabClass& slab_class);

  Catalog& catalog_;
  SegmentTable& table_;
  Reclaimer& reclaimer_;
  Budget& budget_;
  const SegmentFiles& files_;
  GpuMemory& gpus_;
  Mutex mutex_;
  std::map<SlabClass, NamedSlab> named_slabs_ TENSORD_GUARDED_BY(mutex_);
};

}  // namespace tensord::server
