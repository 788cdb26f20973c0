// The simulated driver's entry point, its devices and its contexts.
#include "cuda/driver.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>
#include <sstream>
#include <thread>

#include "tests/cuda/driver_extras.h"
#include "tests/cuda/simulated/simulator.h"

namespace tensord::simulated {
namespace {

constexpr int kGpus = 2;

std::mutex mutex;
pid_t initialised_by = 0;
auto& visible = *new std::vector<int>;
auto& contexts = *new std::array<CUctx_st, kGpus>;
thread_local constinit std::array<CUcontext, 16> context_stack{};
thread_local constinit std::size_t context_depth = 0;

// The documentation names only allocation as potentially unsafe. Users report the waits.
bool is_potentially_unsafe(std::string_view name) {
  const std::array<std::string_view, 15> prefixes = {
      "cuMemAlloc",   "cuMemFree",           "cuMemHostAlloc",     "cuMemCreate",
      "cuMemMap",     "cuMemUnmap",          "cuMemSetAccess",     "cuIpc",
      "cuModule",     "cuStreamSynchronize", "cuStreamQuery",      "cuEventSynchronize",
      "cuEventQuery", "cuMemHostRegister",   "cuMemHostUnregister"};
  return std::ranges::any_of(prefixes,
                             [&](std::string_view each) { return name.starts_with(each); });
}

// What a call returns instead of running, if anything.
CUresult refusal(std::string_view name) {
  if (name == "cuGetErrorName" || name.starts_with("cuCtxP") || name.starts_with("cuThread"))
    return CUDA_SUCCESS;
  if (initialised_by != 0 && initialised_by != getpid()) {
    if (name != "cuInit") violation(std::string(name) + " was called in a forked child");
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  if (initialised_by == 0 && name != "cuInit") return CUDA_ERROR_NOT_INITIALIZED;
  const auto error =
      static_cast<CUresult>(setting("SIMULATED_CUDA_FAIL", std::string(name)).value_or(0));
  if (context_depth == 0) return error;
  CUresult& sticky = current_context().sticky_error;
  if (error >= CUDA_ERROR_ILLEGAL_ADDRESS && error < CUDA_ERROR_NOT_PERMITTED) sticky = error;
  if (sticky != CUDA_SUCCESS) return sticky;
  return is_potentially_unsafe(name) && ruins_captures() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                                                         : error;
}

template <auto kFunction>
struct Entry;

template <typename... Arguments, CUresult (*kFunction)(Arguments...)>
struct Entry<kFunction> {
  static CUresult call(Arguments... arguments) {
    const std::lock_guard lock(mutex);
    const CUresult error = refusal(name);
    return error != CUDA_SUCCESS ? error : kFunction(arguments...);
  }

  static inline const char* name = nullptr;
};

}  // namespace

void violation(const std::string& rule) {
  std::fprintf(stderr, "simulated driver: %s\n", rule.c_str());
  std::abort();
}

void pause() {
  mutex.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(200));
  mutex.lock();
}

std::optional<int> setting(const char* variable, const std::string& key) {
  const char* const value = secure_getenv(variable);
  const std::string list = std::string(",") + (value != nullptr ? value : "");
  const std::size_t found = list.find("," + key + ":");
  return found != std::string::npos ? std::optional(std::stoi(list.substr(found + key.size() + 2)))
                                    : std::nullopt;
}

int driver_version() { return setting("SIMULATED_CUDA_DRIVER", "version").value_or(CUDA_VERSION); }

int attribute(CUdevice_attribute which) {
  return setting("SIMULATED_CUDA_ATTRIBUTES", std::to_string(which))
      .value_or(which == 102 || which == 103 || which == 113 || which == 115);
}

CUctx_st& current_context() {
  if (context_depth == 0) violation("no context is current");
  return *context_stack.at(context_depth - 1);
}

int physical_gpu(int ordinal) { return visible.at(static_cast<std::size_t>(ordinal)); }

}  // namespace tensord::simulated

using namespace tensord::simulated;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuInit(unsigned /*flags*/) {
  if (initialised_by != 0) return CUDA_SUCCESS;
  const char* const chosen = secure_getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(chosen != nullptr ? chosen : "0,1");
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < kGpus; list.ignore()) visible.push_back(gpu);
  if (visible.empty()) return CUDA_ERROR_NO_DEVICE;
  initialised_by = getpid();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = driver_version();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(visible.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < std::ssize(visible) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  for (int i = 0; char& byte : uuid->bytes)
    byte = static_cast<char>(0x11 * i++ + physical_gpu(device));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, static_cast<std::size_t>(size), "Simulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  *bytes = kDeviceBytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice /*device*/) {
  if (static_cast<int>(which) >= 133 && driver_version() < 12030) return CUDA_ERROR_INVALID_VALUE;
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  *can = device != peer ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = contexts.at(static_cast<std::size_t>(device)).is_active ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts.at(static_cast<std::size_t>(device));
  (*context)->ordinal = device;
  (*context)->is_active = true;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.at(context_depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = &current_context();
  --context_depth;
  return CUDA_SUCCESS;
}

// As the real one, it answers a name that it does not know with success and a null pointer. Unlike
// the real one, it knows each function at one version only.
extern "C" [[gnu::visibility("default")]] CUresult cuGetProcAddress(
    const char* symbol, void** address, int asked, cuuint64_t /*flags*/,
    CUdriverProcAddressQueryResult* /*status*/) {
  *address = nullptr;
  if (asked > driver_version()) return CUDA_ERROR_INVALID_VALUE;
  if (setting("SIMULATED_CUDA_FAIL", symbol) == -1) return CUDA_SUCCESS;
  if (std::strcmp(symbol, "cuCtxRecordEvent") == 0 && asked == 12050) {
    Entry<record_context_event>::name = "cuCtxRecordEvent";
    *address = reinterpret_cast<void*>(Entry<record_context_event>::call);
  }
#define TENSORD_OFFER(member, function, version)                                            \
  if (std::strcmp(symbol, #function) == 0 && asked == (version)) {                          \
    Entry<function>::name = #function;                                                      \
    *address = reinterpret_cast<void*>(PFN_##function##_v##version{Entry<function>::call}); \
  }
  TENSORD_CUDA_FUNCTIONS(TENSORD_OFFER)
  TENSORD_CUDA_TEST_FUNCTIONS(TENSORD_OFFER)
#undef TENSORD_OFFER
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
