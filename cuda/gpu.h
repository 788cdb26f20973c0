// The seam between tensord and CUDA. A build implements it with the driver, or with no_cuda.cc.
#pragma once

#include <tensord/device.h>

#include <memory>
#include <span>
#include <vector>

#include "core/gpu_buffer.h"
#include "ops/accelerator.h"
#include "os/file.h"

namespace tensord::cuda {

// The stream that a StreamScope names, if any.
using NamedStream = std::optional<void*>;

NamedStream named_stream() noexcept;

struct Properties {
  Device device;  // In this process.
  std::string uuid;
  std::string name;
  std::uint64_t total_bytes = 0;
  bool has_vmm = false;  // Virtual-memory handles, as descriptors.
  bool uses_mps = false;
};

// A buffer that this process has allocated or imported. Destroying it waits for the process's work
// on the GPU. In a forked child that does nothing.
class Memory {
 public:
  virtual ~Memory() = default;

  const GpuBuffer& buffer() const noexcept { return buffer_; }
  std::span<std::byte> bytes() const noexcept { return {data_, buffer_.bytes}; }

  // For an allocation's importers, with CudaSharing::kVmm.
  int descriptor() const noexcept { return descriptor_.get(); }

 protected:
  GpuBuffer buffer_;
  std::byte* data_ = nullptr;
  Fd descriptor_;
};

// Thread-safe, and never destroyed. It has a context, which costs the GPU's memory, only once it
// has been given work.
class Gpu : public ops::Accelerator {
 public:
  virtual const Properties& properties() const noexcept = 0;

  // Throws in a forked child.
  virtual void check_usable() const = 0;

  // Waits for the stream if it is one of this GPU's, else for all of the process's work on the GPU.
  virtual void wait_for(NamedStream stream) const = 0;

  // What an allocation of that size takes.
  virtual std::uint64_t padded(std::uint64_t bytes, CudaSharing sharing) const = 0;

  // Uninitialised. `buffer` has a padded size, and no handle yet.
  virtual std::unique_ptr<Memory> allocate(GpuBuffer buffer) const = 0;

  // Maps an allocation of another process. The descriptor is for CudaSharing::kVmm, and is kept
  // only with `reexport`.
  virtual std::unique_ptr<Memory> import(GpuBuffer buffer, Fd descriptor, bool reexport) const = 0;

  // Repeats `pattern`, whose size is a power of two, and waits. It needs no kernel.
  virtual void fill(std::span<std::byte> range, std::span<const std::byte> pattern) const = 0;

 protected:
  ~Gpu() = default;
};

// Those that this process sees, by ordinal. Throws Unsupported, with the reason, if it cannot use
// CUDA: nothing ever falls back to host memory.
const std::vector<const Gpu*>& visible_gpus();

// Refuses an address that is not in a GPU's memory.
const Gpu& gpu_holding(const void* address);

// Throws InvalidArgument for an ordinal that is too high.
const Gpu& gpu_at(const Device& device);

// Throws Unavailable if `observer`, which is what a message calls this process, cannot see it.
const Gpu& gpu_with(std::string_view uuid, std::string_view observer);

}  // namespace tensord::cuda
