#include "cuda/context.h"

#include "os/deadline.h"

namespace tensord::cuda {

Current::Current(const Context& context) : driver_(driver()), handle_(context.handle_.load()) {
  if (handle_ == nullptr) {
    check(driver_.retain_context(&handle_, context.device_), "cannot use the GPU");
    context.handle_.store(handle_);
  }
  check(driver_.push_context(handle_), "cannot use the GPU");
}

Current::~Current() {
  CUcontext popped = nullptr;
  driver_.pop_context(&popped);
}

std::optional<CUstream> Current::own(NamedStream stream) const {
  if (!stream) return std::nullopt;
  auto* const handle = static_cast<CUstream>(*stream);
  CUcontext owner = nullptr;
  check(driver_.stream_context(handle, &owner), "cannot use the named stream");
  return owner == handle_ ? std::optional(handle) : std::nullopt;
}

void Current::wait_for(std::optional<CUstream> stream) const {
  is_interrupted();  // It cannot be, but an Interrupter learns that we may sleep.
  check(stream ? driver_.wait_for_stream(*stream) : driver_.wait_for_context(),
        "the GPU's work failed");
}

}  // namespace tensord::cuda
