// The back end of a build without the CUDA Toolkit.
#include "core/fail.h"
#include "cuda/gpu.h"
#include "cuda/registration.h"

namespace tensord::cuda {

const std::vector<const Gpu*>& visible_gpus() {
  fail(ErrorCode::kUnsupported,
       "CUDA is unavailable: this tensord was built without the CUDA Toolkit; use cpu, or build it "
       "with nvcc on the PATH");
}

const Gpu& gpu_holding(const void* /*address*/) { return *visible_gpus().front(); }

const Gpu& gpu_in_use() { return *visible_gpus().front(); }

std::shared_ptr<void> register_host_memory(const Gpu& /*gpu*/, std::span<std::byte> /*bytes*/,
                                           MapMode /*access*/) {
  visible_gpus();
  return nullptr;
}

}  // namespace tensord::cuda
