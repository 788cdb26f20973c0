// The back end of a build without the CUDA Toolkit.
#include "core/fail.h"
#include "cuda/gpu.h"

namespace tensord::cuda {

const std::vector<const Gpu*>& visible_gpus() {
  fail(ErrorCode::kUnsupported,
       "CUDA is unavailable: this tensord was built without the CUDA Toolkit; use cpu, or build it "
       "with nvcc on the PATH");
}

const Gpu& gpu_holding(const void* /*address*/) { return *visible_gpus().front(); }

}  // namespace tensord::cuda
