#include "server/allocator.h"

#include <algorithm>
#include <bit>

#include "core/fail.h"

namespace tensord::server {
namespace {

constexpr std::uint64_t kSmallestSlab = 64 << 10;
constexpr std::uint64_t kLargestSlab = 2 << 20;
constexpr std::uint64_t kSlabBytesPerSlot = 512;

void fill(const SegmentFiles& files, const shm::Header& header, const Storage& range,
          const Filling& filling, bool is_zeroed) {
  if (filling.element_bytes == 0 || (is_zeroed && filling.element.bytes == Element{}.bytes)) return;
  files.fill(header, range.byte_offset, range.byte_size,
             std::span(filling.element.bytes).first(filling.element_bytes));
}

}  // namespace

Allocation Allocator::for_named_tensor(std::uint64_t bytes, const Filling& filling) {
  if (bytes > kLargestPacked) return dedicated(SegmentKind::kTensor, std::span(&bytes, 1), filling);
  std::unique_lock lock(named_slab_mutex_);
  SegmentTable::Carved carved = packed(SegmentKind::kNamedSlab, named_slab_, bytes);
  named_slab_ = carved.lease.record().header.id;
  lock.unlock();
  return filled(std::move(carved), filling);
}

Allocation Allocator::for_unnamed_tensor(std::uint64_t bytes, const Filling& filling,
                                         shm::SegmentId slab) {
  if (bytes > kLargestPacked) return dedicated(SegmentKind::kTensor, std::span(&bytes, 1), filling);
  return filled(packed(SegmentKind::kUnnamedSlab, slab, bytes), filling);
}

Allocation Allocator::for_bundle(std::span<const std::uint64_t> sizes, const Filling& filling) {
  if (sizes.size() > kMaxMembers) {
    fail_invalid("there are ", sizes.size(), " storages; the limit is ", kMaxMembers);
  }
  return dedicated(SegmentKind::kBundle, sizes, filling);
}

Allocation Allocator::dedicated(SegmentKind kind, std::span<const std::uint64_t> sizes,
                                const Filling& filling) {
  std::vector<Storage> storages;
  std::uint64_t end = 0;
  for (const std::uint64_t size : sizes) {
    const std::uint64_t offset = round_up(end, kStorageAlignment);
    if (size > kMaxBytes - offset)
      fail_invalid("the size overflows: the limit is ", format_bytes(kMaxBytes));
    storages.push_back({static_cast<std::uint32_t>(storages.size()), offset, size});
    end = offset + size;
  }
  auto [lease, is_zeroed] = table_.create(kind, static_cast<std::uint32_t>(sizes.size()), end);
  fill(files_, lease.record().header, {0, 0, end}, filling, is_zeroed);
  return {std::move(lease), std::move(storages)};
}

SegmentTable::Carved Allocator::packed(SegmentKind kind, shm::SegmentId slab, std::uint64_t bytes) {
  if (auto carved = table_.carve(slab, kind, bytes)) return std::move(*carved);
  // Each slab is twice as large as the last, as far as the budget allows.
  const std::uint64_t least = std::max(kSmallestSlab, std::bit_ceil(bytes));
  for (std::uint64_t size =
           std::clamp(std::bit_floor(2 * table_.data_bytes(slab)), least, kLargestSlab);
       ; size /= 2) {
    try {
      const auto created =
          table_.create(kind, static_cast<std::uint32_t>(size / kSlabBytesPerSlot), size);
      const shm::Header& header = created.lease.record().header;
      fill(files_, header, {0, 0, size}, Filling::zeros(), created.is_zeroed);
      return table_.carve(header.id, kind, bytes).value();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory || size == least) throw;
    }
  }
}

Allocation Allocator::filled(SegmentTable::Carved carved, const Filling& filling) {
  fill(files_, carved.lease.record().header, carved.storage, filling, true);
  return {std::move(carved.lease), {carved.storage}};
}

}  // namespace tensord::server
