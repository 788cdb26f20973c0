// New memory costs several times as much as the copy into it, unless it comes in huge pages. Most
// tensors are too small to get those on their own, so they lie side by side in one mapping.
#include "client/bundle/private_copies.h"

#include <sys/mman.h>

#include <map>
#include <new>

#include "client/bundle/bundle_impl.h"
#include "ops/transfer.h"

namespace tensord::internal {
namespace {

using Memory = std::shared_ptr<std::byte>;

// What a storage takes of the mapping. It is 0 for one that whole pages would be wasted on.
std::uint64_t mapped_bytes(std::uint64_t bytes) {
  return bytes < 8 * page_bytes() ? 0 : round_up(bytes, page_bytes());
}

Memory map_anonymous(std::uint64_t bytes) {
  if (bytes == 0) return nullptr;
  void* const start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail_os("cannot allocate ", format_bytes(bytes));
  return {static_cast<std::byte*>(start), [bytes](std::byte* all) { munmap(all, bytes); }};
}

// It gives back its pages but not its addresses, since Linux allows only so many holes.
Memory part_of(const Memory& mapping, std::uint64_t offset, std::uint64_t bytes) {
  return {mapping.get() + offset,
          [mapping, bytes](std::byte* part) { madvise(part, bytes, MADV_DONTNEED); }};
}

Memory from_heap(std::uint64_t bytes) {
  static constexpr std::align_val_t kAlignment{kStorageAlignment};
  return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
          [](std::byte* start) { ::operator delete(start, kAlignment); }};
}

}  // namespace

std::vector<Memory> private_copies(const Bundle& bundle) {
  using Source = std::pair<std::byte*, std::uint64_t>;  // An empty one has its neighbour's address.
  std::map<Source, Memory> copies;
  std::vector<const Memory*> of_members;
  std::uint64_t total = 0;
  for (const auto& [key, member] : bundle) {
    if (member.device().is_cuda()) fail_invalid("the bundle is on a GPU");
    const Tensor storage = member.storage();
    const auto [copy, is_new] =
        copies.try_emplace({static_cast<std::byte*>(storage.data_ptr()), storage.nbytes()});
    if (is_new) total += mapped_bytes(storage.nbytes());
    of_members.push_back(&copy->second);
  }

  const Memory mapping = map_anonymous(total);
  madvise(mapping.get(), total, MADV_HUGEPAGE);
  ops::CopyBatch batch;
  for (std::uint64_t offset = 0; auto& [source, copy] : copies) {
    const std::uint64_t bytes = mapped_bytes(source.second);
    copy = bytes == 0 ? from_heap(source.second) : part_of(mapping, offset, bytes);
    offset += bytes;
    const Layout layout{DType::kUInt8, {static_cast<std::int64_t>(source.second)}, {1}};
    batch.add(ops::view_of(copy.get(), layout), ops::view_of(source.first, layout));
  }
  batch.run();
  // The huge pages stay. Without this, the kernel would in time fill freed parts to make more.
  madvise(mapping.get(), total, MADV_NOHUGEPAGE);

  std::vector<Memory> starts;
  starts.reserve(of_members.size());
  for (const Memory* copy : of_members) starts.push_back(*copy);
  return starts;
}

}  // namespace tensord::internal
