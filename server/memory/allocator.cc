#include "server/memory/allocator.h"

#include <algorithm>
#include <bit>

#include "core/fail.h"
#include "os/crash_point.h"
#include "os/random.h"
#include "shm/channel/ring_format.h"
#include "shm/segment.h"

namespace tensord::server {
namespace {

constexpr std::uint64_t kMostExtraBytes = 2 << 20;  // Other calls wait for the table meanwhile.

const Packing& packing_in(const MemorySpace& space) {
  return space.gpu != nullptr ? kGpuPacking : kHostPacking;
}

// A survivor keeps all of a dense slab, so named tensors share one only with a few of their size.
std::uint64_t dense_slab_bytes(std::uint64_t bytes) {
  return std::clamp(32 * std::bit_ceil(bytes), kHostPacking.smallest_slab,
                    kHostPacking.largest_slab);
}

}  // namespace

Allocation Allocator::allocate(std::optional<EntryKind> kind, const MemorySpace& space,
                               std::span<const std::uint64_t> sizes, const Filling& filling,
                               shm::SegmentId slab, bool tracks_holds) {
  if (kind == EntryKind::kBundle) {
    if (sizes.size() > kMaxMembers)
      fail_invalid("there are ", sizes.size(), " storages; the limit is ", kMaxMembers);
    return dedicated(space, SegmentKind::kBundle, sizes, filling);
  }
  if (sizes.size() != 1) fail_invalid("a tensor has one storage, not ", sizes.size());
  if (sizes[0] > packing_in(space).largest_packed || space.undo_bytes != 0)
    return dedicated(space, SegmentKind::kTensor, sizes, filling);
  const bool is_sparse = tracks_holds && space.gpu == nullptr;
  SegmentTable::Carved carved =
      kind ? packed_with_names(space, sizes[0], is_sparse)
           : packed(space, SegmentKind::kUnnamedSlab, slab, sizes[0], is_sparse);
  fill(carved.lease.record(), carved.storage, filling, true);
  return {std::move(carved.lease), {carved.storage}};
}

std::vector<Storage> Allocator::allocate_extras(const Allocation& beside,
                                                std::span<const std::uint64_t> sizes) {
  if (sizes.empty()) return {};
  // An eighth of what is free at most, so that no other call fails for want of it.
  std::uint64_t room = kMostExtraBytes;
  while (room != 0 && budget_.missing_for(8 * room) != 0) room /= 4;
  if (budget_.try_charge(room)) return {};
  std::vector<Storage> extras;
  try {
    extras = table_.carve_extras(beside.lease, sizes, room);
  } catch (const Error&) {  // The client does without.
  }
  budget_.refund(room);
  return extras;
}

SegmentTable::Lease Allocator::allocate_channel(const Contents& channel) {
  const SegmentKind kind =
      channel.queue->is_broadcast ? SegmentKind::kBroadcast : SegmentKind::kChannel;
  return create_segment({}, kind, shm::channel_lock_count(channel), shm::channel_bytes(channel),
                        Filling::zeros());
}

SegmentTable::Lease Allocator::allocate_table(const TableSpec& spec) {
  const shm::TableLayout layout(spec);
  SegmentTable::Lease lease = create_segment({}, SegmentKind::kTable, layout.lock_count(),
                                             layout.data_bytes(), Filling::any());
  const Fd file = files_.open_existing(lease.record().header.id);
  const TableRegions regions(file.get(), lease.record().header, layout);
  TableRegions::Sizes needed(layout.region_count());
  if (spec.capacity != 0) {
    for (const auto& place : layout.places)
      needed[place.values] = layout.positions * place.item_bytes;
  }
  regions.write(grow(lease, regions, needed));
  table_.note_grown(lease);
  return lease;
}

TableRegions::Sizes Allocator::grow_table(const SegmentTable::Lease& lease,
                                          std::span<const std::uint64_t> needed) {
  if (!lease.record().is_table()) fail_invalid("the segment is not a table's");
  const Fd file = files_.open_existing(lease.record().header.id);
  return grow(lease, TableRegions(file.get(), lease.record().header), needed);
}

TableRegions::Sizes Allocator::grow(const SegmentTable::Lease& lease, const TableRegions& regions,
                                    std::span<const std::uint64_t> needed) {
  TableRegions::Sizes sizes = regions.sizes_for(needed, 0);
  // The table charges what the file really has. This only keeps the room for that meanwhile.
  std::uint64_t room = regions.cost_of(sizes);
  reclaimer_.charge(room);
  const auto refund = [&room](Budget* budget) { budget->refund(room); };
  const std::unique_ptr<Budget, decltype(refund)> kept(&budget_, refund);

  // Ahead of the need it takes a quarter of what is free at most, and frees nothing for that.
  for (const double generosity : {1.0, 1.0 / 8, 1.0 / 64}) {
    TableRegions::Sizes ample = regions.sizes_for(needed, generosity);
    const std::uint64_t more = std::max(regions.cost_of(ample), room) - room;
    if (budget_.missing_for(4 * more) != 0 || budget_.try_charge(more)) continue;
    room += more;
    sizes = std::move(ample);
    break;
  }
  try {
    regions.allocate(sizes);
  } catch (const Error&) {
    table_.note_grown(lease);
    throw;
  }
  crash_point("a table has grown");
  table_.note_grown(lease);
  return sizes;
}

Allocation Allocator::dedicated(const MemorySpace& space, SegmentKind kind,
                                std::span<const std::uint64_t> sizes, const Filling& filling) {
  std::vector<Storage> storages;
  storages.reserve(sizes.size());
  std::uint64_t end = 0;
  for (const std::uint64_t size : sizes) {
    const std::uint64_t offset = round_up(end, packing_in(space).alignment);
    if (size > kMaxBytes - offset)
      fail_invalid("the size overflows: the limit is ", format_bytes(kMaxBytes));
    storages.push_back({static_cast<std::uint32_t>(storages.size()), offset, size});
    end = offset + size;
  }
  return {create_segment(space, kind, static_cast<std::uint32_t>(sizes.size()), end, filling),
          std::move(storages)};
}

SegmentTable::Carved Allocator::packed(const MemorySpace& space, SegmentKind kind,
                                       shm::SegmentId slab, std::uint64_t bytes, bool is_sparse) {
  if (auto carved = carve(slab, space, kind, bytes, is_sparse)) return std::move(*carved);
  const SegmentTable::Lease created =
      is_sparse ? create_segment(space, kind, shm::kSparseLocks, kSparseDataBytes, Filling::any())
                : create_dense_slab(space, kind, slab, bytes);
  const shm::SegmentId id = created.record().header.id;
  if (auto carved = carve(id, space, kind, bytes, is_sparse)) return std::move(*carved);
  files_.fail_removed(id);
}

std::optional<SegmentTable::Carved> Allocator::carve(shm::SegmentId slab, const MemorySpace& space,
                                                     SegmentKind kind, std::uint64_t bytes,
                                                     bool is_sparse) {
  // The table charges what it has really allocated. This only keeps the room for that meanwhile.
  const std::uint64_t room = is_sparse ? table_.cost_of_carving(slab, bytes) : 0;
  reclaimer_.charge(room);
  const auto refund = [room](Budget* budget) { budget->refund(room); };
  const std::unique_ptr<Budget, decltype(refund)> kept(&budget_, refund);
  return table_.carve(slab, space, kind, is_sparse, bytes);
}

SegmentTable::Lease Allocator::create_dense_slab(const MemorySpace& space, SegmentKind kind,
                                                 shm::SegmentId last, std::uint64_t bytes) {
  // Unless they go by size, each is twice as large as the last. Both as far as the budget allows.
  const Packing& packing = packing_in(space);
  const std::uint64_t least = std::max(packing.smallest_slab, std::bit_ceil(bytes));
  const std::uint64_t wanted = kind == SegmentKind::kNamedSlab && space.gpu == nullptr
                                   ? dense_slab_bytes(bytes)
                                   : std::bit_floor(2 * table_.data_bytes(last));
  for (std::uint64_t size = std::clamp(wanted, least, packing.largest_slab);; size /= 2) {
    try {
      return create_segment(space, kind, static_cast<std::uint32_t>(size / packing.bytes_per_lock),
                            size, Filling::zeros());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory || size == least) throw;
    }
  }
}

SegmentTable::Carved Allocator::packed_with_names(const MemorySpace& space, std::uint64_t bytes,
                                                  bool is_sparse) {
  NamedSlab& slab =
      named_slab({space, is_sparse || space.gpu != nullptr ? 0 : dense_slab_bytes(bytes)});
  const MutexLock lock(slab.mutex);
  SegmentTable::Carved carved = packed(space, SegmentKind::kNamedSlab, slab.id, bytes, is_sparse);
  slab.id = carved.lease.record().header.id;
  return carved;
}

Allocator::NamedSlab& Allocator::named_slab(const SlabClass& slab_class) {
  const MutexLock lock(mutex_);
  return named_slabs_[slab_class];
}

SegmentTable::Lease Allocator::create_segment(const MemorySpace& space, SegmentKind kind,
                                              std::uint32_t lock_count, std::uint64_t data_bytes,
                                              const Filling& filling) {
  SegmentRecord record{kind,
                       {random_u64(), random_u64()},
                       shm::make_header(random_u64() | 1, lock_count,
                                        space.gpu != nullptr ? 0 : data_bytes, space.undo_bytes)};
  std::uint64_t bytes = shm::file_bytes(record.header);
  if (is_sparse(record)) {
    record.header.is_sparse = 1;
    record.ticket = shm::slab_ticket(record.ticket);
    bytes = SparseSlab::empty_bytes();
  } else if (record.is_table()) {
    record.header.format_version = shm::kTableFormat;
    bytes = record.header.data_offset;
  } else if (kind == SegmentKind::kBroadcast) {
    record.header.format_version = shm::kBroadcastFormat;
  }
  std::optional<shm::SegmentId> warm = reclaimer_.reserve(bytes);
  if (warm && !files_.is_in_place(*warm)) {  // Someone has removed it.
    files_.remove(*warm);
    warm.reset();
  }
  try {
    // The file comes before its row: a crash between them leaves an orphan, which is removed.
    if (warm) {
      files_.recycle(*warm, record.header);
    } else {
      files_.create(record.header);
    }
    if (space.gpu != nullptr) record.gpu = allocate_on_gpu(record.header.id, space, data_bytes);
    crash_point("a segment is allocated");
    catalog_.add_segment(record);
    crash_point("a segment is recorded");
  } catch (...) {
    if (record.gpu) gpus_.free(record.header.id);
    if (warm) files_.remove(*warm);
    files_.remove(record.header.id);
    budget_.refund(bytes);
    throw;
  }
  SegmentTable::Lease lease = table_.add(record);
  fill(record, {0, 0, data_bytes}, filling, !warm || record.gpu);
  return lease;
}

GpuBuffer Allocator::allocate_on_gpu(shm::SegmentId id, const MemorySpace& space,
                                     std::uint64_t bytes) {
  for (int attempt = 0;; ++attempt) {
    try {
      return gpus_.allocate(id, space, bytes);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
      if (attempt == 2) {
        if (!reclaimer_.make_room_on(*space.gpu, space.gpu->padded(bytes, space.sharing))) throw;
        attempt = 0;
      }
    }
    // The first sweep only starts the grace of memory that is shared by a classic handle.
    if (attempt == 1) std::this_thread::sleep_for(gpus_.grace());
    reclaimer_.sweep(SegmentTable::Probe::kAll);
  }
}

void Allocator::fill(const SegmentRecord& segment, const Storage& range, const Filling& filling,
                     bool is_zeroed) const {
  if (filling.element_bytes == 0 || (is_zeroed && filling.element.bytes == Element{}.bytes)) return;
  const auto pattern = std::span(filling.element.bytes).first(filling.element_bytes);
  if (segment.gpu) return gpus_.fill(segment, range, pattern);
  files_.fill(segment.header, range.byte_offset, range.byte_size, pattern);
}

}  // namespace tensord::server
