// The CUDA code of a program that uses tensord: its own streams, memory and work, on GPU 0.
#pragma once

#include <tensord/tensord.h>

#include "cuda/driver.h"
#include "tests/cuda/driver_extras.h"

namespace tensord::test {

class Caller {
 public:
  Caller();
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

  // As PyTorch's, it is not ordered with the default stream.
  CUstream new_stream() const;

  std::byte* new_memory(std::size_t bytes) const;

  // These queue their work behind a delay, and return at once. The tensors are contiguous int32.
  void fill_later(const Tensor& tensor, std::int32_t value, CUstream stream) const;
  void copy_later(void* to, const Tensor& from, CUstream stream) const;

  // After all of the process's work.
  std::int32_t read(const void* address) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define TENSORD_MEMBER(member, name, version) PFN_##name##_v##version member = nullptr;
  TENSORD_CUDA_FUNCTIONS(TENSORD_MEMBER)
  TENSORD_CUDA_TEST_FUNCTIONS(TENSORD_MEMBER)
#undef TENSORD_MEMBER

 private:
  void delay(CUstream stream) const;

  std::byte* ballast_ = nullptr;
};

// Throws unless the driver's call succeeded.
void ok(CUresult result);

}  // namespace tensord::test
