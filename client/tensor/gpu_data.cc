#include "client/tensor/gpu_data.h"

#include <algorithm>

namespace tensord {

void client::finish_writes(const shm::Segment& segment) {
  if (const cuda::Gpu* const gpu = gpu_of(segment)) gpu->wait_for(cuda::named_stream());
}

internal::GuardedWork::GuardedWork(std::span<const shm::LockRequest> requests) {
  for (const shm::LockRequest& request : requests) {
    const cuda::Gpu* const gpu = client::gpu_of(*request.target->segment);
    if (gpu == nullptr || std::find(gpus_.begin(), gpus_.end(), gpu) != gpus_.end()) continue;
    gpu->begin();
    gpus_.push_back(gpu);
  }
}

bool internal::GuardedWork::finish() const noexcept {
  bool finished = true;
  for (const cuda::Gpu* const gpu : gpus_) {
    try {
      gpu->wait_for(stream_);
    } catch (const std::exception&) {
      finished = false;
    }
  }
  return finished;
}

}  // namespace tensord
