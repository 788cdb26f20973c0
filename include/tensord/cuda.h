// What is particular to tensors on a GPU. None of it needs the CUDA Toolkit.
#pragma once

#include <tensord/export.h>

#include <optional>
#include <string_view>

namespace tensord {

// How a GPU's memory reaches other processes. The numbers are those of the protocol.
enum class CudaSharing {
  kDefault = 0,  // The daemon's choice.
  kVmm = 1,      // A virtual-memory handle, which lasts as long as anyone maps it.
  kIpc = 2,      // A classic IPC handle, which needs no descriptor but is lost with the daemon.
};

// Takes "vmm" or "ipc".
TENSORD_API CudaSharing parse_cuda_sharing(std::string_view name);

// Names this thread's stream for as long as it lives. Ops then run on that stream, and locks and
// commits wait for it alone. Without one they wait for all of the process's work on its GPUs, which
// ruins the capture of a graph on any thread.
class TENSORD_API StreamScope {
 public:
  // A cudaStream_t or CUstream of a primary context. It must outlive the locks taken meanwhile. One
  // that is released while the stream is being captured lasts until just after the capture.
  [[nodiscard]] explicit StreamScope(void* stream) noexcept;
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope();

 private:
  std::optional<void*> outer_;
};

}  // namespace tensord
