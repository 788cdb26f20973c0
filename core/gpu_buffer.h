// A GPU's memory as the daemon, its catalog and its clients describe it to each other.
#pragma once

#include <tensord/cuda.h>

#include <chrono>
#include <cstdint>
#include <string>

namespace tensord {

// Storages on a GPU are aligned as cudaMalloc's are.
inline constexpr std::uint64_t kGpuAlignment = 256;

struct GpuBuffer {
  std::string uuid;  // Of the GPU, as nvidia-smi writes it. Ordinals differ between processes.
  std::uint64_t bytes = 0;
  CudaSharing sharing = CudaSharing::kVmm;
  std::string ipc_handle{};  // For CudaSharing::kIpc.
  // How long a dead process's kernels are presumed to run on.
  std::chrono::microseconds grace{};
};

}  // namespace tensord
