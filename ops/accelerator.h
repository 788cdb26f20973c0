// What the ops need of a device whose memory the host cannot touch.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "ops/kernels/elementwise.h"

namespace tensord::ops {

// One run of an op over a slice: how many bytes its output and its last input are moved by. Any
// other input moves with the output.
struct SliceOffsets {
  std::int64_t target;
  std::int64_t source;
};

// Thread-safe. Work is queued in order on the calling thread's stream, and may still be running
// when a call returns.
class Accelerator {
 public:
  static constexpr std::size_t kLargestTransfer = 8 << 20;

  // Orders what follows after the caller's earlier work. Throws if the device cannot be used now.
  virtual void begin() const = 0;

  // Waits for what has been queued.
  virtual void finish() const = 0;

  // Uninitialised. Work that is queued before its release may still use it.
  virtual std::shared_ptr<std::byte> scratch(std::uint64_t bytes) const = 0;

  // Both go through a staging buffer in host memory, which is the callback's while it runs.
  virtual void upload(std::span<std::byte> to,
                      const std::function<void(std::byte*)>& produce) const = 0;
  virtual void download(std::span<const std::byte> from,
                        const std::function<void(std::byte*)>& consume) const = 0;

  // Inputs in host memory are single values. With `slices`, which is in the device's memory, the
  // work is done once for each, all at the same time. `before_writing` may be empty.
  virtual void run(const Elementwise& work, std::span<const SliceOffsets> slices,
                   const std::function<void()>& before_writing) const = 0;

 protected:
  ~Accelerator() = default;
};

}  // namespace tensord::ops
