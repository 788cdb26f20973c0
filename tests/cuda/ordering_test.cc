// GPU work is asynchronous, so everything that hands a tensor on must first wait for it. After the
// step under test, this process waits for nothing more, and another one looks.
#include "tests/cuda/caller.h"
#include "tests/cuda/fixture.h"

namespace tensord::test {
namespace {

TEST_P(Gpu, OpsHaveFinishedOnReturn) {
  const Tensor x = integers("x");
  x.add_(1);
  EXPECT_EQ(elsewhere("x"), "[1, 1]");
  x.copy_(std::vector{3, 4});
  EXPECT_EQ(elsewhere("x"), "[3, 4]");
  x.index_add_(0, std::vector{1, 1}, std::vector{10, 20});
  EXPECT_EQ(elsewhere("x"), "[3, 34]");
}

TEST_P(Gpu, AnOpComesAfterEarlierWorkOnAnyStream) {
  const Caller caller;
  const Tensor x = integers("x");
  const Guard guard = x.write();
  caller.fill_later(x, 5, caller.new_stream());
  EXPECT_THAT(x.add_(1).tolist<int>(), ElementsAre(6, 6));
  caller.fill_later(x, 7, caller.new_stream());
  EXPECT_THAT(store.create(kUnnamed, {2}).copy_(x).tolist<int>(), ElementsAre(7, 7));
}

TEST_P(Gpu, ReleasingAWriteLockWaits) {
  const Caller caller;
  const Tensor x = integers("x");
  Guard guard = x.write();
  caller.fill_later(x, 5, caller.new_stream());
  guard.release();
  EXPECT_EQ(elsewhere("x"), "[5, 5]");
  EXPECT_EQ(x.version(), 1);
}

TEST_P(Gpu, ReleasingAReadLockWaits) {
  const Caller caller;
  const Tensor x = integers("x", {2}, 5);
  std::byte* const snapshot = caller.new_memory(x.nbytes());
  Guard guard = lock({x}, {store.create(kUnnamed, {})});
  caller.copy_later(snapshot, x, caller.new_stream());
  guard.release();
  EXPECT_EQ(tensorctl({"op", "x", "zero_"}).err, "");
  EXPECT_EQ(caller.read(snapshot), 5);
}

TEST_P(Gpu, ANamedStreamRunsTheOpsAndIsAllThatIsWaitedFor) {
  const Caller caller;
  CUstream ours = caller.new_stream();
  CUstream other = caller.new_stream();
  const Tensor x = integers("x");
  const Tensor unrelated = integers("unrelated");
  caller.fill_later(unrelated, 1, other);
  const StreamScope scope(ours);
  Guard guard = x.write();
  caller.fill_later(x.slice(0, 0, 1), 5, ours);
  x.add_(std::vector{1, 2});
  caller.fill_later(x.slice(0, 1), 9, ours);
  guard.release();
  EXPECT_EQ(elsewhere("x"), "[6, 9]");
  if (is_simulated()) {
    EXPECT_EQ(caller.query_stream(other), CUDA_ERROR_NOT_READY);
  }
}

TEST_P(Gpu, ACommitWaits) {
  const Caller caller;
  StagedBundle staged = store.stage("m", {{"a", {2}, DType::kInt32}}, {.device = "cuda"});
  caller.fill_later(staged["a"], 5, caller.new_stream());
  staged.commit();
  EXPECT_EQ(elsewhere("m:a"), "[5, 5]");
}

TEST_P(Gpu, MakingAReferenceWaits) {
  const Caller caller;
  const Tensor x = integers(kUnnamed);
  caller.fill_later(x, 5, caller.new_stream());
  const std::string reference = x.make_reference();
  store.put("reference", ArrayView(reference.data(), DType::kUInt8, {std::ssize(reference)}),
            {.overwrite = true});
  const auto claim = [](const Store& s) {
    const Tensor bytes = s.open("reference");
    require(s.claim({static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()})[1].item<int>() ==
            5);
  };
  EXPECT_EQ(worker(claim).wait(), 0);
}

TEST_P(Gpu, DroppingTheLastHandleWaits) {
  const Caller caller;
  caller.fill_later(integers("x"), 5, caller.new_stream());
  EXPECT_EQ(elsewhere("x"), "[5, 5]");
}

TEST_P(Gpu, LocksAreRefusedDuringACapture) {
  const Caller caller;
  const Tensor x = integers("x");
  CUstream stream = caller.new_stream();
  CUgraph graph = nullptr;
  for (const bool named : {true, false}) {
    std::optional<StreamScope> scope;
    if (named) scope.emplace(stream);
    ok(caller.begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_ERROR(kInvalidArgument, "being captured", x.write());
    EXPECT_ERROR(kInvalidArgument, "being captured", x.add_(1));
    caller.end_capture(stream, &graph);
  }
  EXPECT_EQ(x.add_(1).version(), 1);
}

}  // namespace
}  // namespace tensord::test
