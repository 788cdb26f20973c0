// Segments whose data is on a GPU, and what their locks must wait for.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cuda/gpu.h"
#include "shm/lock/lockable.h"

namespace tensord::client {

// One for each segment and process, whatever the access.
struct GpuData final : shm::ExternalData {
  GpuData(const cuda::Gpu& gpu, std::unique_ptr<cuda::Memory> imported)
      : ExternalData{imported->bytes(), imported->buffer().grace},
        gpu(gpu),
        memory(std::move(imported)) {}

  const cuda::Gpu& gpu;
  const std::unique_ptr<cuda::Memory> memory;
};

// Both are null for host memory.
inline const GpuData* gpu_data_of(const shm::Segment& segment) noexcept {
  return static_cast<const GpuData*>(segment.external());
}
inline const cuda::Gpu* gpu_of(const shm::Segment& segment) noexcept {
  return segment.external() != nullptr ? &gpu_data_of(segment)->gpu : nullptr;
}

// Call before others learn of the segment: they must see what this thread has written to it.
void finish_writes(const shm::Segment& segment);

}  // namespace tensord::client

namespace tensord::internal {

// The GPU work that may be issued under one guard.
class GuardedWork {
 public:
  // Call before locking. Throws if a GPU cannot be used now.
  explicit GuardedWork(std::span<const shm::LockRequest> requests);

  // Call before unlocking. False if the work has failed.
  bool finish() const noexcept;

 private:
  cuda::NamedStream stream_ = cuda::named_stream();
  std::vector<const cuda::Gpu*> gpus_;
};

}  // namespace tensord::internal
