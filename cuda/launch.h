// What the host tells a kernel. There are two kernels for each dtype, and both take a Launch.
#pragma once

#include "ops/accelerator.h"
#include "ops/loop/loop_nest.h"

namespace tensord::cuda {

inline constexpr unsigned kThreadsPerBlock = 256;
inline constexpr std::size_t kPackBytes = 16;

// DTYPE below is a name of DType's without the "k", as in TENSORD_DTYPES.
//
// "tensord_strided_DTYPE" has a thread for each element, and takes anything.
//
// "tensord_packed_DTYPE" has one for each 16 bytes. Its output and inputs are contiguous, aligned
// and of its dtype, or else single values, and it neither copies, masks nor draws random numbers.
struct Launch {
  struct Input {
    const std::byte* data;  // Null for a single value.
    Element value;          // That value, of the type that the formula works on.
    DType dtype;
    bool is_unrounded;  // It goes into the computation without being rounded to the kernel's dtype.
  };

  ops::Formula formula;
  DType out_dtype;
  std::byte* out;
  std::uint64_t first;  // The element of the first thread.
  std::uint64_t threads;
  std::uint32_t input_count;
  std::array<Input, ops::kMaxInputs> inputs;
  ops::Parameters parameters;
  const ops::SliceOffsets* slices;  // If set, they make one more loop around the others.
  bool is_small;                    // Every index and size fits in 32 bits.
  std::uint32_t depth;
  decltype(ops::LoopNest::loops) loops;
};

static_assert(sizeof(Launch) <= 4096, "the limit for a kernel's arguments");

}  // namespace tensord::cuda
