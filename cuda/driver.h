// The CUDA driver, loaded on first use so that tensord also starts where there is none.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstddef>
#include <string_view>

// Our name for each function, the driver's, and the version of its signature. Asking for the
// toolkit's own version instead would give some of them other arguments.
#define TENSORD_CUDA_FUNCTIONS(X)                                \
  X(init, cuInit, 2000)                                          \
  X(error_name, cuGetErrorName, 6000)                            \
  X(version, cuDriverGetVersion, 2020)                           \
  X(device_count, cuDeviceGetCount, 2000)                        \
  X(device, cuDeviceGet, 2000)                                   \
  X(device_uuid, cuDeviceGetUuid, 11040)                         \
  X(device_name, cuDeviceGetName, 2000)                          \
  X(device_bytes, cuDeviceTotalMem, 3020)                        \
  X(device_attribute, cuDeviceGetAttribute, 2000)                \
  X(can_reach, cuDeviceCanAccessPeer, 4000)                      \
  X(context_state, cuDevicePrimaryCtxGetState, 7000)             \
  X(retain_context, cuDevicePrimaryCtxRetain, 7000)              \
  X(push_context, cuCtxPushCurrent, 4000)                        \
  X(pop_context, cuCtxPopCurrent, 4000)                          \
  X(wait_for_context, cuCtxSynchronize, 2000)                    \
  X(create_stream, cuStreamCreate, 2000)                         \
  X(wait_for_stream, cuStreamSynchronize, 2000)                  \
  X(stream_context, cuStreamGetCtx, 9020)                        \
  X(is_capturing, cuStreamIsCapturing, 10000)                    \
  X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, 10010) \
  X(call_on_host, cuLaunchHostFunc, 10000)                       \
  X(create_event, cuEventCreate, 2000)                           \
  X(destroy_event, cuEventDestroy, 4000)                         \
  X(record_event, cuEventRecord, 2000)                           \
  X(query_event, cuEventQuery, 2000)                             \
  X(wait_for_event, cuEventSynchronize, 2000)                    \
  X(pointer_attribute, cuPointerGetAttribute, 4000)              \
  X(free_bytes, cuMemGetInfo, 3020)                              \
  X(allocate, cuMemAlloc, 3020)                                  \
  X(free, cuMemFree, 3020)                                       \
  X(allocate_on_stream, cuMemAllocAsync, 11020)                  \
  X(free_on_stream, cuMemFreeAsync, 11020)                       \
  X(allocate_pinned, cuMemHostAlloc, 2020)                       \
  X(register_host, cuMemHostRegister, 6050)                      \
  X(unregister_host, cuMemHostUnregister, 4000)                  \
  X(ipc_export, cuIpcGetMemHandle, 4010)                         \
  X(ipc_open, cuIpcOpenMemHandle, 11000)                         \
  X(ipc_close, cuIpcCloseMemHandle, 4010)                        \
  X(vmm_granularity, cuMemGetAllocationGranularity, 10020)       \
  X(vmm_create, cuMemCreate, 10020)                              \
  X(vmm_release, cuMemRelease, 10020)                            \
  X(vmm_export, cuMemExportToShareableHandle, 10020)             \
  X(vmm_import, cuMemImportFromShareableHandle, 10020)           \
  X(vmm_reserve, cuMemAddressReserve, 10020)                     \
  X(vmm_unreserve, cuMemAddressFree, 10020)                      \
  X(vmm_map, cuMemMap, 10020)                                    \
  X(vmm_unmap, cuMemUnmap, 10020)                                \
  X(vmm_set_access, cuMemSetAccess, 10020)                       \
  X(set_bytes, cuMemsetD8Async, 3020)                            \
  X(upload, cuMemcpyHtoDAsync, 3020)                             \
  X(download, cuMemcpyDtoHAsync, 3020)                           \
  X(copy, cuMemcpyDtoDAsync, 3020)                               \
  X(load_module, cuModuleLoadData, 2000)                         \
  X(find_kernel, cuModuleGetFunction, 2000)                      \
  X(launch, cuLaunchKernel, 4000)

namespace tensord::cuda {

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define TENSORD_MEMBER(member, name, version) PFN_##name##_v##version member = nullptr;
  TENSORD_CUDA_FUNCTIONS(TENSORD_MEMBER)
#undef TENSORD_MEMBER

  // cuCtxRecordEvent. Null in a driver older than CUDA 12.5.
  CUresult (*record_context_event)(CUcontext, CUevent) = nullptr;
};

// Loaded and initialised. Throws Unsupported with the reason otherwise, and in a child that was
// forked after its parent used CUDA.
const Driver& driver();

// The one translation of the driver's errors: "<what>: <cause>".
void check(CUresult result, std::string_view what);

// The same for loading our kernels. It names the driver that they need, if this one is older.
void check_loaded(CUresult result);

// Whether the call was refused because a stream is being captured into a graph.
bool is_capture_error(CUresult result) noexcept;

inline CUdeviceptr to_device(const void* address) noexcept {
  return reinterpret_cast<CUdeviceptr>(address);
}

inline std::byte* from_device(CUdeviceptr address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tensord::cuda
