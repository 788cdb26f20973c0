// The kernels' entry points. They are compiled to a fatbin, which the driver loads on first use.
#include "cuda/kernels.h"

namespace tensord::cuda::kernels {

__device__ __forceinline__ std::uint64_t thread_index() {
  return std::uint64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
}

#define TENSORD_KERNELS(Name, ...)                                                              \
  extern "C" __global__ void __launch_bounds__(kThreadsPerBlock)                                \
      tensord_strided_##Name(const __grid_constant__ Launch launch) {                           \
    if (thread_index() < launch.threads) strided<Name>(launch, DType::k##Name, thread_index()); \
  }                                                                                             \
  extern "C" __global__ void __launch_bounds__(kThreadsPerBlock)                                \
      tensord_packed_##Name(const __grid_constant__ Launch launch) {                            \
    if (thread_index() < launch.threads) packed<Name>(launch, thread_index());                  \
  }
TENSORD_DTYPES(TENSORD_KERNELS)

}  // namespace tensord::cuda::kernels
