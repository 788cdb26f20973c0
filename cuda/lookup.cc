// Finding a GPU among the visible ones.
#include "core/fail.h"
#include "cuda/gpu.h"

namespace tensord::cuda {

const Gpu& gpu_at(const Device& device) {
  const std::vector<const Gpu*>& gpus = visible_gpus();
  if (device.index() >= std::ssize(gpus)) {
    fail_invalid("there is no device ", to_string(device), ": the last is cuda:", gpus.size() - 1);
  }
  return *gpus[static_cast<std::size_t>(device.index())];
}

const Gpu& gpu_with(std::string_view uuid, std::string_view observer) {
  for (const Gpu* gpu : visible_gpus()) {
    if (gpu->properties().uuid == uuid) return *gpu;
  }
  fail(ErrorCode::kUnavailable, "the device ", quote(uuid), " is not visible to ", observer,
       "; check its CUDA_VISIBLE_DEVICES, or the GPUs of its container");
}

}  // namespace tensord::cuda
