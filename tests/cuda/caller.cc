#include "tests/cuda/caller.h"

#include <dlfcn.h>

#include "tests/cuda/fixture.h"

namespace tensord::test {
namespace {

constexpr std::size_t kBallastBytes = 256 << 20;

}  // namespace

void ok(CUresult result) {
  require(result == CUDA_SUCCESS, ("CUDA error " + std::to_string(result)).c_str());
}

Caller::Caller() {
  const auto find = reinterpret_cast<PFN_cuGetProcAddress_v12000>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2"));
#define TENSORD_RESOLVE(member, name, version)                                                    \
  ok(find(#name, reinterpret_cast<void**>(&(member)), version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, \
          nullptr));
  TENSORD_CUDA_FUNCTIONS(TENSORD_RESOLVE)
  TENSORD_CUDA_TEST_FUNCTIONS(TENSORD_RESOLVE)
#undef TENSORD_RESOLVE
  CUdevice first = 0;
  CUcontext context = nullptr;
  ok(init(0));
  ok(device(&first, 0));
  ok(retain_context(&context, first));
  ok(push_context(context));
  if (!is_simulated()) ballast_ = new_memory(kBallastBytes);
}

Caller::~Caller() {
  wait_for_context();
  if (ballast_ != nullptr) free(cuda::to_device(ballast_));
  CUcontext context = nullptr;
  pop_context(&context);
}

CUstream Caller::new_stream() const {
  CUstream stream = nullptr;
  ok(create_stream(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

std::byte* Caller::new_memory(std::size_t bytes) const {
  CUdeviceptr address = 0;
  ok(allocate(&address, bytes));
  return cuda::from_device(address);
}

// The simulated driver delays everything by itself.
void Caller::delay(CUstream stream) const {
  for (int i = 0; i < 500 && ballast_ != nullptr; ++i)
    ok(set_bytes(cuda::to_device(ballast_), 0, kBallastBytes, stream));
}

void Caller::fill_later(const Tensor& tensor, std::int32_t value, CUstream stream) const {
  delay(stream);
  ok(set_words(cuda::to_device(tensor.data_ptr()), value, tensor.numel(), stream));
}

void Caller::copy_later(void* to, const Tensor& from, CUstream stream) const {
  delay(stream);
  ok(copy(cuda::to_device(to), cuda::to_device(from.data_ptr()), from.nbytes(), stream));
}

std::int32_t Caller::read(const void* address) const {
  std::int32_t value = 0;
  ok(wait_for_context());
  ok(download(&value, cuda::to_device(address), sizeof value, CU_STREAM_LEGACY));
  ok(wait_for_context());
  return value;
}

}  // namespace tensord::test
