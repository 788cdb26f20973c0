#include "client/channel/pinned_buffers.h"

#include <algorithm>

#include "client/store/pinned_memory.h"
#include "core/fail.h"
#include "core/layout.h"
#include "cuda/registration.h"

namespace tensord::internal {
namespace {

// One is being read, a loop's variable keeps the one before, and the GPU may be two behind.
constexpr std::size_t kBuffersForEachField = 4;

std::uint64_t padded(std::uint64_t size) { return round_up(size + 1, kStorageAlignment); }

// Its last owner leaves it to the GPU to say when it may go.
class Block {
 public:
  Block(const cuda::Gpu& gpu, std::size_t size)
      : memory_(::operator new(size, kAlignment),
                [](void* start) { ::operator delete(start, kAlignment); }),
        pinned_{&gpu, cuda::register_host_memory(gpu, {data(), size}, MapMode::kReadWrite)} {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { std::move(pinned_).discard(std::move(memory_)); }

  std::byte* data() const noexcept { return static_cast<std::byte*>(memory_.get()); }

 private:
  static constexpr std::align_val_t kAlignment{kStorageAlignment};

  std::shared_ptr<void> memory_;
  client::PinnedRange pinned_;
};

}  // namespace

PinnedBuffers::PinnedBuffers(std::span<const std::uint64_t> sizes) : gpu_(cuda::gpu_in_use()) {
  std::uint64_t total = 0;
  for (const std::uint64_t size : sizes) total += kBuffersForEachField * padded(size);
  const auto block = std::make_shared<Block>(gpu_, total);
  memory_ = block;
  std::byte* next = block->data();
  for (const std::uint64_t size : sizes) {
    for (Buffer& buffer : fields_.emplace_back(kBuffersForEachField))
      buffer.data = std::exchange(next, next + padded(size));
  }
}

std::shared_ptr<std::byte> PinnedBuffers::take(std::size_t field) {
  if (generation_ != fork_generation()) return nullptr;
  const std::lock_guard lock(mutex_);
  std::vector<Buffer>& buffers = fields_[field];
  try {
    for (Buffer& buffer : buffers) {
      if (!buffer.is_lent || !buffer.views.expired()) continue;
      buffer.backlog = gpu_.backlog(cuda::named_stream());
      buffer.is_lent = false;
    }
    const auto oldest = std::ranges::find(buffers, false, &Buffer::is_lent);
    if (oldest == buffers.end() || !is_ready(*oldest)) return nullptr;
    std::rotate(oldest, oldest + 1, buffers.end());
  } catch (const Error&) {
    return nullptr;  // The GPU has failed, which is no reason to withhold a message.
  }
  Buffer& buffer = buffers.back();
  const auto views = std::make_shared<std::shared_ptr<void>>(memory_);
  buffer.views = views;
  buffer.is_lent = true;
  return {views, buffer.data};
}

// It waits only briefly, since the caller may have Python's lock.
bool PinnedBuffers::is_ready(Buffer& buffer) const {
  if (!buffer.backlog) return true;
  const cuda::Progress progress = buffer.backlog->wait(Deadline(kNoWait));
  if (progress == cuda::Progress::kCapturing) buffer.backlog = gpu_.backlog(cuda::named_stream());
  return progress == cuda::Progress::kFinished;
}

}  // namespace tensord::internal
