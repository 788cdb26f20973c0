// Which of this process's mappings pin_memory() has registered with CUDA, and when that ends.
//
// A copy fails unless it lies wholly inside one registration or outside all of them. So a segment
// is registered whole. The exception is a sparse slab, whose holes must stay holes: there it is the
// exact bytes of one tensor.
//
// A copy of pinned memory may still be queued when the last handle goes. Whatever would unmap the
// memory then, or let the daemon free it, waits until the GPU has finished with it.
#pragma once

#include <memory>
#include <optional>

#include "core/contents.h"
#include "cuda/gpu.h"
#include "shm/segment.h"

namespace tensord::client {

// The lock index that stands for all of a segment that is not a sparse slab.
inline constexpr std::uint32_t kWholeSegment = 0;

struct PinnedRange {
  // Destroys the registration and then `memory`, once no queued work can use them.
  void discard(std::shared_ptr<void> memory) && noexcept;

  const cuda::Gpu* gpu;
  std::shared_ptr<void> registration;
};

// Use it instead of make_shared for any mapping that pin() may be given, except a sparse slab.
std::shared_ptr<const shm::Segment> make_pinnable(shm::Segment segment);

// Only a sparse slab needs the storage. Throws Unsupported without CUDA, even if there is nothing
// to do. Thread-safe.
void pin(const std::shared_ptr<const shm::Segment>& segment, const Storage& storage = {});

// Hands over what pin() has registered, if anything. Under fork_mutex().
std::optional<PinnedRange> take_pinned(const shm::Segment& segment, std::uint32_t lock_index);

// For a whole segment whose addresses are about to show other pages, of which CUDA would not learn.
// It waits for the queued work.
void unpin(const shm::Segment& segment);

}  // namespace tensord::client
