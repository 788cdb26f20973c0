#include "core/gpu_buffer.h"

#include "core/fail.h"

namespace tensord {

CudaSharing parse_cuda_sharing(std::string_view name) {
  if (name == "vmm") return CudaSharing::kVmm;
  if (name == "ipc") return CudaSharing::kIpc;
  fail_invalid("unknown way of sharing ", quote(name), "; use vmm or ipc");
}

}  // namespace tensord
