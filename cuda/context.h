// A GPU's primary context, which tensord shares with the rest of the process and never resets.
#pragma once

#include <atomic>
#include <optional>

#include "cuda/driver.h"
#include "cuda/gpu.h"

namespace tensord::cuda {

// Thread-safe.
class Context {
 public:
  explicit Context(CUdevice device) noexcept : device_(device) {}

  CUdevice device() const noexcept { return device_; }

 private:
  friend class Current;
  CUdevice device_;
  mutable std::atomic<CUcontext> handle_{nullptr};  // Retained on first use.
};

// Makes a context this thread's current one for as long as it lives, and leads to the driver.
class Current {
 public:
  explicit Current(const Context& context);
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current();

  const Driver* operator->() const noexcept { return &driver_; }

  // The stream, if there is one and it belongs to this context.
  std::optional<CUstream> own(NamedStream stream) const;

  // Where this thread's work goes.
  CUstream stream() const { return own(named_stream()).value_or(CU_STREAM_LEGACY); }

  // Without a stream, for all of the context's work.
  void wait_for(std::optional<CUstream> stream) const;

 private:
  const Driver& driver_;
  CUcontext handle_;
};

// For a destructor. After a fork, a sticky error or the driver's own exit there is nothing to undo.
template <typename Undo>
void clean_up(const Context& context, const Undo& undo) noexcept {
  try {
    undo(Current(context));
  } catch (const std::exception&) {
  }
}

}  // namespace tensord::cuda
