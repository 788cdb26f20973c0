// What the receiver of a pinned channel sees its messages in.
//
// A window will not do. It is copy-on-write, which CUDA cannot register without copying it, and its
// slot goes back to the senders whether or not a copy to the GPU is still queued. So each field has
// a few buffers of pinned memory, which take turns. One is used again when its last view has gone,
// and the work that was queued by then has ended.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "cuda/gpu.h"
#include "os/fork.h"

namespace tensord::internal {

// Thread-safe.
class PinnedBuffers {
 public:
  // For fields of these sizes in bytes.
  explicit PinnedBuffers(std::span<const std::uint64_t> sizes);

  // Null if views or the GPU have all of the field's buffers, and in a forked child.
  std::shared_ptr<std::byte> take(std::size_t field);

 private:
  struct Buffer {
    std::byte* data = nullptr;
    std::weak_ptr<void> views{};
    bool is_lent = false;
    std::unique_ptr<cuda::Backlog> backlog{};  // As of a moment after its last view.
  };

  bool is_ready(Buffer& buffer) const;

  const cuda::Gpu& gpu_;
  const std::uint32_t generation_ = fork_generation();
  std::shared_ptr<void> memory_;
  std::mutex mutex_;
  std::vector<std::vector<Buffer>> fields_;  // The least recently used buffer first.
};

}  // namespace tensord::internal
