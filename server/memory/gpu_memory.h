// The daemon's memory on GPUs: the budgets, and what outlives a restart.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "cuda/gpu.h"
#include "server/catalog/records.h"
#include "server/host/fd_store.h"
#include "server/host/mutex.h"

namespace tensord::server {

struct GpuOptions {
  std::optional<std::uint64_t> limit_bytes;  // For each GPU.
  CudaSharing sharing = CudaSharing::kDefault;
  std::chrono::milliseconds grace{100};
  bool allow_mps = false;
};

// Where a segment's data goes.
struct MemorySpace {
  const cuda::Gpu* gpu = nullptr;  // Null for host memory.
  CudaSharing sharing = CudaSharing::kDefault;
  std::uint64_t undo_bytes = 0;  // As for shm::make_header().

  bool is_where(const SegmentRecord& segment) const {
    return gpu == nullptr ? !segment.gpu
                          : segment.gpu && segment.gpu->uuid == gpu->properties().uuid &&
                                segment.gpu->sharing == sharing;
  }

  friend bool operator<(const MemorySpace& a, const MemorySpace& b) {
    return std::pair(a.gpu, a.sharing) < std::pair(b.gpu, b.sharing);
  }
};

// What the segment takes on that GPU, or on the host if it is null.
inline std::uint64_t bytes_on(const cuda::Gpu* gpu, const SegmentRecord& segment,
                              std::uint64_t host_bytes) {
  if (gpu == nullptr) return segment.gpu ? 0 : host_bytes;
  return segment.gpu && segment.gpu->uuid == gpu->properties().uuid ? segment.gpu->bytes : 0;
}

struct GpuUsage {
  cuda::Properties properties;
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;
};

// Thread-safe. CUDA is not touched until something needs it.
class GpuMemory {
 public:
  explicit GpuMemory(const GpuOptions& options) : options_(options) {}
  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;
  ~GpuMemory();

  // `device` is empty, "cpu", "cuda:N" in the daemon's own order, or a GPU's UUID.
  MemorySpace resolve(const std::string& device, CudaSharing sharing) const;

  // Throws Unsupported unless MPS has been allowed. `user` is who would go through it.
  void check_mps_allowed(std::string_view user) const;

  // Takes back what systemd has kept of these segments. The memory of the others is lost.
  void adopt(const std::vector<SegmentRecord>& segments);

  // Has systemd let go of them, since it would keep their memory while the daemon is stopped.
  static void purge(const std::vector<SegmentRecord>& segments);

  // Zeros. Throws OutOfMemory with what is needed and what is free.
  GpuBuffer allocate(shm::SegmentId id, const MemorySpace& space, std::uint64_t bytes);

  // Nobody may map it any more. An unknown segment is no error.
  void free(shm::SegmentId id);

  bool is_lost(const SegmentRecord& segment) const;

  // Throws Unavailable if the segment's memory went with an earlier daemon.
  void check_not_lost(const SegmentRecord& segment) const;

  struct Location {
    const cuda::Gpu* gpu = nullptr;  // Null for host memory.
    std::span<std::byte> bytes{};
  };

  // The caller keeps the segment alive for these. The descriptor is -1 if there is none.
  Location locate(const SegmentRecord& segment) const;
  int descriptor(const SegmentRecord& segment) const;
  void fill(const SegmentRecord& segment, const Storage& range,
            std::span<const std::byte> pattern) const;

  // Empty without a usable GPU.
  std::vector<GpuUsage> usage() const;

  std::chrono::milliseconds grace() const noexcept { return options_.grace; }

 private:
  struct Block {
    const cuda::Gpu* gpu;
    std::unique_ptr<cuda::Memory> memory;
  };

  const Block& block_of(const SegmentRecord& segment) const;
  std::uint64_t limit_of(const cuda::Gpu& gpu) const;
  void charge(const cuda::Gpu& gpu, std::uint64_t bytes);

  const GpuOptions options_;
  FdStore fd_store_;
  mutable Mutex mutex_;
  std::unordered_map<shm::SegmentId, Block> blocks_ TENSORD_GUARDED_BY(mutex_);
  std::map<const cuda::Gpu*, std::uint64_t> used_bytes_ TENSORD_GUARDED_BY(mutex_);
};

}  // namespace tensord::server
