#include "cuda/staging.h"

#include "ops/accelerator.h"

namespace tensord::cuda {

class Staging::Loan {
 public:
  Loan(Staging& staging, const Current& cuda) : Loan(staging) {
    constexpr std::size_t kMostInFlight = 4;
    constexpr std::string_view kFailure = "cannot allocate a staging buffer";
    {
      const std::lock_guard lock(staging.mutex_);
      std::deque<Buffer>& buffers = staging.buffers_;
      if (buffers.size() >= kMostInFlight ||
          (!buffers.empty() && cuda->query_event(buffers.front().drained) == CUDA_SUCCESS)) {
        buffer = buffers.front();
        buffers.pop_front();
      }
    }
    if (buffer.drained == nullptr)
      check(cuda->create_event(&buffer.drained, CU_EVENT_DISABLE_TIMING), kFailure);
    if (buffer.data == nullptr)
      check(cuda->allocate_pinned(&buffer.data, ops::Accelerator::kLargestTransfer, 0), kFailure);
    check(cuda->wait_for_event(buffer.drained), "an upload failed");
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    const std::lock_guard lock(staging_.mutex_);
    if (buffer.drained != nullptr) staging_.buffers_.push_back(buffer);
  }

  Buffer buffer;

 private:
  explicit Loan(Staging& staging) : staging_(staging) {}

  Staging& staging_;
};

void Staging::upload(const Current& cuda, std::span<std::byte> to,
                     const std::function<void(std::byte*)>& produce) {
  const Loan loan(*this, cuda);
  produce(static_cast<std::byte*>(loan.buffer.data));
  CUstream stream = cuda.stream();
  check(cuda->upload(to_device(to.data()), loan.buffer.data, to.size(), stream),
        "cannot copy to the GPU");
  check(cuda->record_event(loan.buffer.drained, stream), "cannot copy to the GPU");
}

void Staging::download(const Current& cuda, std::span<const std::byte> from,
                       const std::function<void(std::byte*)>& consume) {
  const Loan loan(*this, cuda);
  CUstream stream = cuda.stream();
  check(cuda->download(loan.buffer.data, to_device(from.data()), from.size(), stream),
        "cannot copy from the GPU");
  cuda.wait_for(stream);
  consume(static_cast<std::byte*>(loan.buffer.data));
}

}  // namespace tensord::cuda
