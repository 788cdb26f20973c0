#include "cuda/driver.h"

#include <dlfcn.h>

#include <memory>

#include "core/fail.h"
#include "os/fork.h"
#include "os/fork_gate.h"

namespace tensord::cuda {
namespace {

// No mutex guards these, since a forked child could inherit it locked. Loading twice does no harm.
constinit std::atomic<const Driver*> loaded{nullptr};
constinit std::atomic<std::uint32_t> initialised_in{0};  // A fork generation.

template <typename... Parts>
[[noreturn]] void fail_unavailable(const Parts&... reason) {
  fail(ErrorCode::kUnsupported, "CUDA is unavailable: ", reason...);
}

// Why CUDA cannot be used at all, if that is what the result says.
const char* obstacle(CUresult result) {
  switch (result) {
    case CUDA_ERROR_NOT_INITIALIZED:
      return "the driver did not start, as happens in a child that was forked after its parent "
             "used CUDA";
    case CUDA_ERROR_STUB_LIBRARY: return "libcuda.so.1 is the toolkit's stub, not a driver";
    case CUDA_ERROR_DEVICE_UNAVAILABLE: return "the GPU is in exclusive mode, and taken";
    case CUDA_ERROR_NO_DEVICE: return "no GPU is visible";
    case CUDA_ERROR_SYSTEM_NOT_READY: return "the system's GPU services are not running yet";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
      return "libcuda.so.1 does not match the kernel's driver";
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      return "this GPU cannot use the compatibility driver";
    default: break;
  }
  constexpr int kInsufficientDriver = 35;  // The driver's header has no name for it.
  return result == kInsufficientDriver ? "the driver is too old" : nullptr;
}

std::string describe(const Driver* table, CUresult result) {
  const char* name = nullptr;  // The stub leaves it so.
  if (table != nullptr) table->error_name(result, &name);
  const char* const reason = obstacle(result);
  return str_cat(reason != nullptr ? reason
                 : name != nullptr ? name
                                   : "the driver failed",
                 " (CUDA error ", static_cast<int>(result), ")");
}

std::unique_ptr<Driver> resolve() {
  const std::lock_guard no_fork(kForkGate);  // A child would find the library half-loaded.
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc's is per thread
  if (library == nullptr) fail_unavailable("there is no NVIDIA driver (", dlerror(), ")");
  const auto find =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  if (find == nullptr) fail_unavailable("the driver is older than CUDA 12");
  const auto address_of = [find](const char* name, int version) {
    void* address = nullptr;
    const CUresult result =
        find(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (result != CUDA_SUCCESS) fail_unavailable(describe(nullptr, result));
    if (address == nullptr) fail_unavailable("the driver has no ", name);
    return address;
  };
  auto table = std::make_unique<Driver>();
#define TENSORD_RESOLVE(member, name, version) \
  table->member = reinterpret_cast<PFN_##name##_v##version>(address_of(#name, version));
  TENSORD_CUDA_FUNCTIONS(TENSORD_RESOLVE)
#undef TENSORD_RESOLVE
  return table;
}

}  // namespace

const Driver& driver() {
  if (const std::uint32_t owner = initialised_in.load(); owner != 0 && owner != fork_generation()) {
    fail_unavailable(
        "this process was forked after its parent used CUDA; start workers with spawn or exec");
  }
  if (const Driver* const table = loaded.load()) return *table;
  std::unique_ptr<Driver> table = resolve();
  initialised_in.store(fork_generation());
  if (const CUresult result = table->init(0); result != CUDA_SUCCESS) {
    initialised_in.store(0);  // The next call tries again, since a driver may come up later.
    fail_unavailable(describe(table.get(), result));
  }
  const Driver* first = nullptr;
  return loaded.compare_exchange_strong(first, table.get()) ? *table.release() : *first;
}

void check(CUresult result, std::string_view what) {
  if (result == CUDA_SUCCESS) return;
  const std::string message = str_cat(what, ": ", describe(loaded.load(), result));
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY: throw Error(ErrorCode::kOutOfMemory, message);
    case CUDA_ERROR_NOT_SUPPORTED:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION: throw Error(ErrorCode::kUnsupported, message);
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
      fail_invalid(
          "a stream is being captured into a graph, which would replay its work outside the lock; "
          "lock around the graph's launch instead");
    default:
      throw Error(obstacle(result) != nullptr ? ErrorCode::kUnsupported : ErrorCode::kUnavailable,
                  message);
  }
}

}  // namespace tensord::cuda
