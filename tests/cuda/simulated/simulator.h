// A stand-in for libcuda.so.1, for tests only. It repeats what we believe of the real driver, and
// is as unkind as those beliefs allow:
//
// - Allocations are memfds, so passing descriptors and dying are real.
// - The host cannot read its addresses, and new memory holds garbage.
// - Work waits in its stream until something synchronizes with it, or asks twice for an event.
//   Streams are never ordered with each other, and the default one goes first.
// - A call that is invalid during a capture ruins it, whichever thread makes it.
// - An access that a mapping does not allow is a sticky error. A memset of read-only memory is
//   refused instead.
// - What the documentation leaves undefined aborts the process.
//
// It has two GPUs of 1 GiB, which are peers. These variables steer it:
//
//   CUDA_VISIBLE_DEVICES=1,0
//   SIMULATED_CUDA_FAIL=cuMemCreate:2,...   those calls return those errors, of which 700 to 799
//                                           are sticky; -1 takes the function away
//   SIMULATED_CUDA_ATTRIBUTES=133:1,...     those device attributes have those values
//   SIMULATED_CUDA_DRIVER=version:12020     it lacks what came after that version of CUDA
//   SIMULATED_CUDA_DRIVER=free_waits:0      cuMemFree does not synchronize, as it need not
#pragma once

#include <cuda.h>

#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

struct CUctx_st {  // NOLINT(readability-identifier-naming): the driver's name
  int ordinal = 0;
  bool is_active = false;
  CUresult sticky_error = CUDA_SUCCESS;
  std::vector<CUstream> streams;  // The default one first.
};

namespace tensord::simulated {

inline constexpr std::size_t kDeviceBytes = std::size_t{1} << 30;
inline constexpr std::size_t kGranule = 2 << 20;

// All of the driver's functions run under one mutex, which guards everything here.

[[noreturn]] void violation(const std::string& rule);

// Lets other threads into the driver for a moment.
void pause();

// From a variable of the form "KEY:NUMBER,...".
std::optional<int> setting(const char* variable, const std::string& key);

int driver_version();
int attribute(CUdevice_attribute which);

CUctx_st& current_context();

// Which of the machine's GPUs has that ordinal in this process.
int physical_gpu(int ordinal);

struct IllegalAddress {};

// For work that is running: where the host can reach a range, all of which must be mapped. Throws
// IllegalAddress if the work's GPU may not access it so.
std::byte* resolve(CUdeviceptr address, std::size_t size, CUmemAccess_flags access);
inline constexpr auto kRead = CU_MEM_ACCESS_FLAGS_PROT_READ;
inline constexpr auto kWrite = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

int running_gpu();  // That work's ordinal.

bool is_read_only(CUdeviceptr address);  // For the current context's GPU.

bool is_pinned(const void* address);

// For the host's side of a copy, which must be inside one registration or outside all of them.
bool may_copy(const void* address, std::size_t size, CUmemAccess_flags access);

// `touched` has an address in each allocation that the work uses.
void enqueue(CUstream handle, std::vector<CUdeviceptr> touched, std::function<void()> work);

bool has_pending_work(CUdeviceptr start, std::size_t size);

// Runs what the current context has queued, whether or not a stream is being captured.
void drain();

// For a call that CUDA counts as potentially unsafe. It ruins the captures that forbid this thread
// such calls, and returns whether there are any.
bool ruins_captures();

CUresult record_context_event(CUcontext context, CUevent event);  // cuCtxRecordEvent.

}  // namespace tensord::simulated
