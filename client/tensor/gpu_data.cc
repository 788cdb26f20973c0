#include "client/tensor/gpu_data.h"

#include <algorithm>

#include "shm/lock/storage_lock.h"

namespace tensord::client {

void finish_writes(const shm::Segment& segment) {
  if (const cuda::Gpu* const gpu = gpu_of(segment)) gpu->wait_for(cuda::named_stream());
}

GuardedWork::GuardedWork(std::span<const shm::LockRequest> requests) {
  for (const shm::LockRequest& request : requests) {
    const shm::Segment& segment = *request.target->segment;
    const cuda::Gpu* const gpu = gpu_of(segment);
    if (gpu == nullptr) continue;
    auto part =
        std::find_if(parts_.begin(), parts_.end(), [gpu](const Part& p) { return p.gpu == gpu; });
    if (part == parts_.end()) {
      gpu->begin();
      part = parts_.insert(part, {gpu, {}});
    }
    if (request.mode == shm::Mode::kWrite)
      part->written.push_back(&segment.cell(request.target->index));
  }
}

bool GuardedWork::finish() const noexcept {
  bool finished = true;
  for (const Part& part : parts_) {
    try {
      part.gpu->wait_for(stream_);
    } catch (const std::exception&) {
      for (shm::LockCell* const slot : part.written) shm::mark_torn(*slot);
      finished = false;
    }
  }
  return finished;
}

}  // namespace tensord::client
