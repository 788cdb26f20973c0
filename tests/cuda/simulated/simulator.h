// A stand-in for libcuda.so.1, for tests only. It repeats what we believe of the real driver, and
// is as unkind as those beliefs allow:
//
// - Allocations are memfds, so passing descriptors and dying are real.
// - The host cannot read its addresses, and new memory holds garbage.
// - Work waits in its stream until something synchronizes with it. Streams are never ordered with
//   each other, and the default one goes first.
// - What the documentation leaves undefined aborts the process.
//
// It has two GPUs of 1 GiB. These variables steer it:
//
//   CUDA_VISIBLE_DEVICES=1,0
//   SIMULATED_CUDA_FAIL=cuMemCreate:2,...   those calls return those errors, of which 700 to 799
//                                           are sticky; -1 takes the function away
//   SIMULATED_CUDA_ATTRIBUTES=133:1,...     those device attributes have those values
#pragma once

#include <cuda.h>

#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <vector>

struct CUctx_st {  // NOLINT(readability-identifier-naming): the driver's name
  int ordinal = 0;
  CUresult sticky_error = CUDA_SUCCESS;
  std::vector<CUstream> streams;  // The default one first.
};

namespace tensord::simulated {

inline constexpr std::size_t kDeviceBytes = std::size_t{1} << 30;
inline constexpr std::size_t kGranule = 2 << 20;

// All of the driver's functions run under one mutex, which guards everything here.

[[noreturn]] void violation(const std::string& rule);

CUctx_st& current_context();

// Which of the machine's GPUs has that ordinal in this process.
int physical_gpu(int ordinal);

// Where the host can reach a range of the current GPU's memory, all of which must be accessible.
std::byte* resolve(CUdeviceptr address, std::size_t size);

bool is_pinned(const void* address);

// `touched` has an address in each allocation that the work uses.
void enqueue(CUstream handle, std::vector<CUdeviceptr> touched, std::function<void()> work);

bool has_pending_work(CUdeviceptr start, std::size_t size);

}  // namespace tensord::simulated
