// Where storages go: a bundle's share a segment, a large tensor has its own, and small tensors are
// packed into slabs, because a process runs out of mappings long before it runs out of memory.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "core/cast.h"
#include "server/segment_table.h"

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
  static constexpr std::uint64_t kLargestPacked = 256 << 10;

  Allocator(SegmentTable& table, const SegmentFiles& files) : table_(table), files_(files) {}

  Allocation for_named_tensor(std::uint64_t bytes, const Filling& filling);

  // Unnamed tensors never share a slab with named ones, nor with another client's: `slab` is the
  // one that this client used last.
  Allocation for_unnamed_tensor(std::uint64_t bytes, const Filling& filling, shm::SegmentId slab);

  Allocation for_bundle(std::span<const std::uint64_t> sizes, const Filling& filling);

 private:
  Allocation dedicated(SegmentKind kind, std::span<const std::uint64_t> sizes,
                       const Filling& filling);
  SegmentTable::Carved packed(SegmentKind kind, shm::SegmentId slab, std::uint64_t bytes);
  Allocation filled(SegmentTable::Carved carved, const Filling& filling);

  SegmentTable& table_;
  const SegmentFiles& files_;
  std::mutex named_slab_mutex_;
  shm::SegmentId named_slab_ = 0;
};

}  // namespace tensord::server
