#include "client/store/pinned_memory.h"

#include <map>

#include "client/store/dropped_storages.h"
#include "core/fail.h"
#include "cuda/registration.h"
#include "os/fork.h"

namespace tensord::client {
namespace {

using Key = std::pair<const shm::Segment*, std::uint32_t>;
using Ranges = std::map<Key, PinnedRange>;

// Null until something is pinned, and never destroyed. What it points to is under fork_mutex().
constinit std::atomic<Ranges*> ranges{nullptr};

bool is_pinned(const Key& key) {
  const std::lock_guard lock(fork_mutex());
  return ranges != nullptr && ranges.load()->contains(key);
}

std::optional<PinnedRange> take_whole(const shm::Segment& segment) {
  if (ranges == nullptr) return std::nullopt;
  const std::lock_guard lock(fork_mutex());
  return take_pinned(segment, kWholeSegment);
}

// Registering a copy-on-write mapping would copy all of it. A sealed bundle's publisher has one,
// and so may a field of a channel's slot. Registering a table would allocate all of its holes.
bool can_be_pinned(const shm::Segment& segment) {
  return segment.external() == nullptr && segment.home() == shm::Home::kStore &&
         !segment.is_table() && (segment.access() == MapMode::kReadOnly || !segment.is_sealed());
}

}  // namespace

void PinnedRange::discard(std::shared_ptr<void> memory) && noexcept {
  struct Both {
    std::shared_ptr<void> memory;
    std::shared_ptr<void> registration;  // Destroyed first.
  };
  gpu->discard(std::make_shared<Both>(Both{std::move(memory), std::move(registration)}));
}

std::shared_ptr<const shm::Segment> make_pinnable(shm::Segment segment) {
  return {new shm::Segment(std::move(segment)), [](shm::Segment* dropped) {
            std::unique_ptr<shm::Segment> owned(dropped);
            if (auto pinned = take_whole(*dropped)) std::move(*pinned).discard(std::move(owned));
          }};
}

void pin(const std::shared_ptr<const shm::Segment>& segment, const Storage& storage) {
  const cuda::Gpu& gpu = cuda::gpu_in_use();
  const bool is_slab = segment->header().is_sparse != 0;
  const Key key(segment.get(), is_slab ? storage.lock_index : kWholeSegment);
  if (!can_be_pinned(*segment) || (is_slab && storage.byte_size == 0) || is_pinned(key)) return;

  gpu.collect();
  DroppedStorages::never_reuse(segment);  // A reuse would not wait for the GPU.
  const std::span<std::byte> bytes =
      is_slab ? segment->data().subspan(storage.byte_offset, storage.byte_size) : segment->data();
  // If another thread has been quicker, this one is destroyed outside the mutex.
  PinnedRange pinned{&gpu, cuda::register_host_memory(gpu, bytes, segment->access())};
  const std::lock_guard lock(fork_mutex());
  if (ranges == nullptr) ranges = new Ranges;
  ranges.load()->try_emplace(key, std::move(pinned));
}

std::optional<PinnedRange> take_pinned(const shm::Segment& segment, std::uint32_t lock_index) {
  if (ranges == nullptr) return std::nullopt;
  auto node = ranges.load()->extract({&segment, lock_index});
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

void unpin(const shm::Segment& segment) {
  const std::optional<PinnedRange> pinned = take_whole(segment);
  if (!pinned) return;
  try {
    pinned->gpu->wait(Deadline(kForever));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller cannot turn back
  }
}

}  // namespace tensord::client
