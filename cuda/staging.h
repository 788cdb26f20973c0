// Transfers through a few pinned buffers, so that the host fills one while the GPU drains another.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <span>

#include "cuda/context.h"

namespace tensord::cuda {

// Thread-safe. Buffers are allocated when all are busy, and are never freed.
class Staging {
 public:
  // As in ops::Accelerator.
  void upload(const Current& cuda, std::span<std::byte> to,
              const std::function<void(std::byte*)>& produce);
  void download(const Current& cuda, std::span<const std::byte> from,
                const std::function<void(std::byte*)>& consume);

 private:
  struct Buffer {
    void* data = nullptr;
    CUevent drained = nullptr;  // Recorded after its latest upload.
  };
  class Loan;

  std::mutex mutex_;
  std::deque<Buffer> buffers_;  // Those not on loan, the longest unused first.
};

}  // namespace tensord::cuda
