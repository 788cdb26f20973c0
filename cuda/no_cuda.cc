// The back end of a build without CUDA.
#include "core/fail.h"
#include "cuda/devices.h"

namespace tensord::cuda {

void require_device(const Device& device) {
  if (!device.is_cuda()) return;
  fail(ErrorCode::kUnsupported, "the device ", to_string(device),
       " is unavailable because this build of tensord has no CUDA support; use cpu");
}

}  // namespace tensord::cuda
