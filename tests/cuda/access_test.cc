// Who may read and write a mapping: read-only handles, and other GPUs.
#include "tests/cuda/caller.h"
#include "tests/cuda/fixture.h"

namespace tensord::test {
namespace {

CreateOptions by_descriptor(std::int32_t fill) {
  return {.device = "cuda", .fill = fill, .cuda_sharing = CudaSharing::kVmm};
}

// The driver refuses the call where it sees the mapping's access. Otherwise the write faults, which
// ruins its process's context, so that is another one.
template <int kOrdinal>
void write_to_readonly(const Store& store) {
  const Tensor writable = store.open("x");
  const Tensor x = store.open("x", {.readonly = true});
  require(x.tolist<int>() == std::vector{7, 7});
  const Caller caller(kOrdinal);
  const auto fill = [&](const Tensor& tensor, unsigned value) {
    const CUresult queued =
        caller.set_words(cuda::to_device(tensor.data_ptr()), value, 2, caller.new_stream());
    return queued == CUDA_SUCCESS ? caller.wait_for_context() : queued;
  };
  ok(fill(writable, 7));
  const CUresult stray = fill(x, 1);
  require(stray == CUDA_ERROR_INVALID_VALUE || stray == CUDA_ERROR_ILLEGAL_ADDRESS,
          "the write was neither refused nor a fault");
}

TEST_P(Gpu, AStrayWriteToAReadOnlyTensorFails) {
  const Tensor x = store.create("x", {2}, DType::kInt32, by_descriptor(7));
  EXPECT_EQ(worker(write_to_readonly<0>).wait(), 0);
  EXPECT_THAT(x.tolist<int>(), ElementsAre(7, 7));
  const Tensor readonly = store.open("x", {.readonly = true});
  x.add_(1);
  EXPECT_THAT(readonly.tolist<int>(), ElementsAre(8, 8));
}

TEST_P(Gpu, AViewOfAReadOnlyHandleIsKnownToOverlap) {
  const Tensor x = store.put("x", std::vector{1, 2, 3, 4}, {.device = "cuda"});
  const Tensor readonly = store.open("x", {.readonly = true});
  ArrayView tail(readonly.slice(0, 1).data_ptr(), DType::kInt32, {3});
  tail.is_cuda = true;
  x.slice(0, 0, 3).add_(tail);
  EXPECT_THAT(x.tolist<int>(), ElementsAre(3, 5, 7, 4));
}

TEST_P(Gpu, APeerReachesATensorAndItsLockWaitsForThePeer) {
  if (store.status().gpus.size() < 2) GTEST_SKIP() << "there is only one GPU";
  const Caller peer(1);
  int is_peer = 0;
  ok(peer.can_reach(&is_peer, 1, 0));
  if (is_peer == 0) GTEST_SKIP() << "the second GPU cannot reach the first";
  const Tensor x = store.create("x", {2}, DType::kInt32, by_descriptor(0));
  CUstream stream = peer.new_stream();
  for (const bool named : {true, false}) {
    std::optional<StreamScope> scope;
    if (named) scope.emplace(stream);
    Guard guard = x.write();
    peer.fill_later(x, named ? 6 : 7, stream);
    guard.release();
    EXPECT_TRUE(peer.is_idle(stream));
    EXPECT_EQ(elsewhere("x"), named ? "[6, 6]" : "[7, 7]");
  }
  EXPECT_EQ(worker(write_to_readonly<1>).wait(), 0);
  EXPECT_EQ(elsewhere("x"), "[7, 7]");
}

}  // namespace
}  // namespace tensord::test
