#include "cuda/registration.h"

#include <map>
#include <mutex>

#include "core/fail.h"
#include "cuda/context.h"

namespace tensord::cuda {
namespace {

// The driver refuses a second registration, and a range's last one may still be waiting for work to
// end when the next is wanted. So they are counted. A forked child never gets as far as the mutex,
// since Current throws there.
class Registration {
 public:
  Registration(const Context& context, std::span<std::byte> bytes, MapMode access)
      : context_(context), start_(bytes.data()) {
    const Current cuda(context);
    const std::lock_guard lock(mutex);
    if (!counts().contains(start_)) {
      const bool is_read_only = access == MapMode::kReadOnly;
      const unsigned flags =
          CU_MEMHOSTREGISTER_PORTABLE | (is_read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
      const CUresult result = cuda->register_host(start_, bytes.size(), flags);
      if (is_read_only && result == CUDA_ERROR_NOT_SUPPORTED) {
        fail(ErrorCode::kUnsupported,
             "this GPU cannot pin memory that is mapped read-only; open it writable");
      }
      check(result, "cannot pin " + format_bytes(bytes.size()));
    }
    ++counts()[start_];
  }
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

  ~Registration() {
    clean_up(context_, [this](const Current& cuda) {
      const std::lock_guard lock(mutex);
      if (--counts()[start_] != 0) return;
      counts().erase(start_);
      cuda->unregister_host(start_);
    });
  }

 private:
  // Under the mutex, and never destroyed.
  static std::map<void*, std::size_t>& counts() {
    static auto& all = *new std::map<void*, std::size_t>;
    return all;
  }

  static inline constinit std::mutex mutex;
  const Context& context_;
  void* start_;
};

const Context& context_of(const Gpu& gpu) {
  return *contexts().at(static_cast<std::size_t>(gpu.properties().device.index()));
}

}  // namespace

const Gpu& gpu_in_use() {
  for (const Gpu* const gpu : visible_gpus()) {
    if (context_of(*gpu).is_active()) return *gpu;
  }
  return *visible_gpus().front();
}

std::shared_ptr<void> register_host_memory(const Gpu& gpu, std::span<std::byte> bytes,
                                           MapMode access) {
  return std::make_shared<Registration>(context_of(gpu), bytes, access);
}

}  // namespace tensord::cuda
