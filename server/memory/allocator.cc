#include "server/memory/allocator.h"

#include <algorithm>
#include <bit>

#include "core/fail.h"
#include "shm/channel/ring_format.h"

namespace tensord::server {
namespace {

struct Packing {
  std::uint64_t largest_packed;
  std::uint64_t smallest_slab;
  std::uint64_t largest_slab;
  std::uint64_t bytes_per_slot;
  std::uint64_t alignment;
};

const Packing& packing_in(const MemorySpace& space) {
  static constexpr Packing kHost{256 << 10, 64 << 10, 2 << 20, 512, kStorageAlignment};
  static constexpr Packing kGpu{4 << 20, 2 << 20, 32 << 20, 2048, kGpuAlignment};
  return space.gpu != nullptr ? kGpu : kHost;
}

}  // namespace

Allocation Allocator::for_named_tensor(const MemorySpace& space, std::uint64_t bytes,
                                       const Filling& filling) {
  if (bytes > packing_in(space).largest_packed)
    return dedicated(space, SegmentKind::kTensor, std::span(&bytes, 1), filling);
  std::unique_lock lock(mutex_);
  NamedSlab& slab = named_slabs_[space];
  lock.unlock();
  lock = std::unique_lock(slab.mutex);
  SegmentTable::Carved carved = packed(space, SegmentKind::kNamedSlab, slab.id, bytes);
  slab.id = carved.lease.record().header.id;
  lock.unlock();
  return filled(std::move(carved), filling);
}

Allocation Allocator::for_unnamed_tensor(const MemorySpace& space, std::uint64_t bytes,
                                         const Filling& filling, shm::SegmentId slab) {
  if (bytes > packing_in(space).largest_packed)
    return dedicated(space, SegmentKind::kTensor, std::span(&bytes, 1), filling);
  return filled(packed(space, SegmentKind::kUnnamedSlab, slab, bytes), filling);
}

Allocation Allocator::for_bundle(const MemorySpace& space, std::span<const std::uint64_t> sizes,
                                 const Filling& filling) {
  if (sizes.size() > kMaxMembers) {
    fail_invalid("there are ", sizes.size(), " storages; the limit is ", kMaxMembers);
  }
  return dedicated(space, SegmentKind::kBundle, sizes, filling);
}

SegmentTable::Lease Allocator::for_channel(const Contents& channel) {
  const std::uint64_t bytes = shm::channel_bytes(channel);
  auto [lease, is_zeroed] =
      table_.create({}, SegmentKind::kChannel, shm::channel_lock_count(channel), bytes);
  fill(lease.record(), {0, 0, bytes}, Filling::zeros(), is_zeroed);
  return std::move(lease);
}

Allocation Allocator::dedicated(const MemorySpace& space, SegmentKind kind,
                                std::span<const std::uint64_t> sizes, const Filling& filling) {
  std::vector<Storage> storages;
  std::uint64_t end = 0;
  for (const std::uint64_t size : sizes) {
    const std::uint64_t offset = round_up(end, packing_in(space).alignment);
    if (size > kMaxBytes - offset)
      fail_invalid("the size overflows: the limit is ", format_bytes(kMaxBytes));
    storages.push_back({static_cast<std::uint32_t>(storages.size()), offset, size});
    end = offset + size;
  }
  auto [lease, is_zeroed] =
      table_.create(space, kind, static_cast<std::uint32_t>(sizes.size()), end);
  fill(lease.record(), {0, 0, end}, filling, is_zeroed);
  return {std::move(lease), std::move(storages)};
}

SegmentTable::Carved Allocator::packed(const MemorySpace& space, SegmentKind kind,
                                       shm::SegmentId slab, std::uint64_t bytes) {
  if (auto carved = table_.carve(slab, space, kind, bytes)) return std::move(*carved);
  // Each slab is twice as large as the last, as far as the budget allows.
  const Packing& packing = packing_in(space);
  const std::uint64_t least = std::max(packing.smallest_slab, std::bit_ceil(bytes));
  for (std::uint64_t size =
           std::clamp(std::bit_floor(2 * table_.data_bytes(slab)), least, packing.largest_slab);
       ; size /= 2) {
    try {
      const auto created = table_.create(
          space, kind, static_cast<std::uint32_t>(size / packing.bytes_per_slot), size);
      const SegmentRecord& segment = created.lease.record();
      fill(segment, {0, 0, size}, Filling::zeros(), created.is_zeroed);
      return table_.carve(segment.header.id, space, kind, bytes).value();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory || size == least) throw;
    }
  }
}

Allocation Allocator::filled(SegmentTable::Carved carved, const Filling& filling) {
  fill(carved.lease.record(), carved.storage, filling, true);
  return {std::move(carved.lease), {carved.storage}};
}

void Allocator::fill(const SegmentRecord& segment, const Storage& range, const Filling& filling,
                     bool is_zeroed) const {
  if (filling.element_bytes == 0 || (is_zeroed && filling.element.bytes == Element{}.bytes)) return;
  const auto pattern = std::span(filling.element.bytes).first(filling.element_bytes);
  segment.gpu ? gpus_.fill(segment, range, pattern)
              : files_.fill(segment.header, range.byte_offset, range.byte_size, pattern);
}

}  // namespace tensord::server
