// Choosing and launching the kernels for an op.
#pragma once

#include <map>
#include <mutex>

#include "core/dtypes.h"
#include "cuda/context.h"
#include "ops/accelerator.h"

namespace tensord::cuda {

// One context's. Thread-safe.
class Launcher {
 public:
  // As ops::Accelerator::run().
  void run(const Current& cuda, const ops::Elementwise& work,
           std::span<const ops::SliceOffsets> slices, const std::function<void()>& before_writing);

 private:
  struct Kernels {
    CUfunction strided = nullptr;
    CUfunction packed = nullptr;
  };

  Kernels kernels_for(const Current& cuda, DType dtype);

  std::mutex mutex_;
  CUmodule module_ = nullptr;
  std::map<DType, Kernels> kernels_;
};

}  // namespace tensord::cuda
