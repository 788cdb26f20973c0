// When the driver, the GPU or the request is not what it should be.
#include <filesystem>

#include "tests/cuda/caller.h"
#include "tests/cuda/fixture.h"

namespace tensord::test {
namespace {

constexpr const char* kFail = "SIMULATED_CUDA_FAIL";

TEST_P(Gpu, UnknownAndInvisibleDevicesAndAFullGpuEachSaySo) {
  EXPECT_ERROR(kInvalidArgument, "there is no device cuda:99",
               store.create("x", {1}, DType::kInt8, {.device = "cuda:99"}));
  const Daemon generous({"--cuda-sharing", GetParam(), "--cuda-memory-limit", "64TiB"});
  const Store other = generous.connect();
  EXPECT_ERROR(kOutOfMemory, "stop other programs",
               other.create("x", {kMiB, kMiB}, DType::kInt8, {.device = "cuda"}));
  EXPECT_EQ(other.status().gpus.at(0).used_bytes + other.status().used_bytes + other.list().size(),
            0);

  if (store.status().gpus.size() < 2) GTEST_SKIP() << "an invisible device needs two GPUs";
  integers("first", {}, 1);
  store.create("second", {}, DType::kInt32, {.device = "cuda:1", .fill = 2});
  const Variable only_second("CUDA_VISIBLE_DEVICES", "1");
  EXPECT_THAT(elsewhere("first"), HasSubstr("is not visible to this process"));
  EXPECT_EQ(elsewhere("second"), "2");
  EXPECT_THAT(tensorctl({"info", "second"}).out, HasSubstr("cuda:0"));
  const Daemon narrow;
  EXPECT_ERROR(kUnavailable, "is not visible to the daemon",
               narrow.connect().create("x", {1}, DType::kInt8, {.device = "cuda:0"}));
}

TEST_P(Gpu, WithoutAUsableDriverOnlyCudaIsRefused) {
  SKIP_UNLESS_SIMULATED();
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"cuInit:34", "stub"},
      {"cuInit:35", "too old"},
      {"cuInit:46", "exclusive mode"},
      {"cuInit:100", "no GPU is visible"},
      {"cuInit:802", "not running yet"},
      {"cuInit:803", "does not match"},
      {"cuInit:804", "compatibility"},
      {"cuMemMap:-1", "has no cuMemMap"},
      {"cuDevicePrimaryCtxRetain:46", "exclusive mode"}};
  integers("x");
  for (const auto& [fault, reason] : cases) {
    std::optional<Daemon> blind;
    {
      const Variable failing(kFail, fault);
      blind.emplace();
      EXPECT_THAT(elsewhere("x"), HasSubstr(reason));
    }
    const Store other = blind->connect();
    EXPECT_ERROR(kUnsupported, reason, other.create("x", {1}, DType::kInt8, {.device = "cuda"}));
    EXPECT_EQ(other.create("x", {}).add_(1).item<int>(), 1);
  }
}

TEST_P(Gpu, TheToolkitsStubIsNotADriver) {
  if (!std::filesystem::exists(TENSORD_CUDA_STUB) ||
      !std::string_view(TENSORD_CUDA_STUB).ends_with("stubs/libcuda.so"))
    GTEST_SKIP() << "the toolkit's stub is not here";
  const TemporaryFolder folder;
  std::filesystem::create_symlink(TENSORD_CUDA_STUB, folder / "libcuda.so.1");
  const Variable path("LD_LIBRARY_PATH", folder.path());
  EXPECT_THAT(tensorctl({"create", "x", "--shape", "1", "--device", "cuda"}).err,
              HasSubstr("the toolkit's stub"));
  EXPECT_EQ(tensorctl({"create", "x", "--shape", "1"}).err, "");
}

TEST_P(Gpu, MpsNeedsConsentAndVmmNeedsSupport) {
  SKIP_UNLESS_SIMULATED();
  const Variable attributes("SIMULATED_CUDA_ATTRIBUTES", "133:1,103:0");
  EXPECT_ERROR(kUnsupported, "--cuda-allow-mps",
               Daemon().connect().create("x", {1}, DType::kInt8, {.device = "cuda"}));
  const Daemon consenting({"--cuda-allow-mps"});
  const Store other = consenting.connect();
  other.create("x", {1}, DType::kInt8, {.device = "cuda"});
  other.create("x", {1}, DType::kInt8, {"cuda", 0, true, CudaSharing::kIpc});
  EXPECT_ERROR(kUnsupported, "share by ipc",
               other.create("y", {1}, DType::kInt8, {"cuda", 0, false, CudaSharing::kVmm}));
}

TEST_P(Gpu, AFailureAtAnyStepOfACreateLeavesNothing) {
  SKIP_UNLESS_SIMULATED();
  using Calls = std::vector<std::string>;
  const bool vmm = GetParam() == "vmm";
  for (const std::string& call :
       vmm ? Calls{"cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemExportToShareableHandle",
                   "cuMemsetD8Async"}
           : Calls{"cuMemAlloc", "cuIpcGetMemHandle", "cuMemsetD8Async"}) {
    const Variable failing(kFail, call + ":1");
    const Daemon broken({"--cuda-sharing", GetParam()});
    const Store other = broken.connect();
    EXPECT_ERROR(kUnavailable, "CUDA error 1",
                 other.create("x", {1}, DType::kInt8, {.device = "cuda"}));
    EXPECT_EQ(other.status().gpus[0].used_bytes + other.status().used_bytes + other.list().size(),
              0)
        << call;
  }
  for (const std::string& call :
       vmm ? Calls{"cuMemImportFromShareableHandle", "cuMemAddressReserve", "cuMemMap"}
           : Calls{"cuIpcOpenMemHandle"}) {
    const Variable failing(kFail, call + ":1");
    EXPECT_ERROR(kUnavailable, "CUDA error 1", integers("x"));
    EXPECT_TRUE(store.list().empty());
    EXPECT_TRUE(eventually([&] { return used_bytes() == 0; })) << call;
  }
}

TEST_P(Gpu, TheDaemonServesHostMemoryAfterAStickyError) {
  SKIP_UNLESS_SIMULATED();
  std::optional<Daemon> ruined;
  {
    const Variable failing(kFail, "cuStreamSynchronize:700");
    ruined.emplace(std::vector<std::string>{"--cuda-sharing", GetParam()});
  }
  const Store other = ruined->connect();
  for (int i = 0; i < 2; ++i)
    EXPECT_ERROR(kUnavailable, "CUDA_ERROR_ILLEGAL_ADDRESS",
                 other.create("x", {1}, DType::kInt8, {.device = "cuda"}));
  EXPECT_EQ(other.create("x", {}).add_(1).item<int>(), 1);
}

TEST_P(Gpu, FailedWorkTearsOnlyWhatItWrote) {
  SKIP_UNLESS_SIMULATED();
  const Tensor read = integers("read");
  const Tensor written = integers("written");
  {
    Guard guard = lock({read}, {written});
    const Variable failing(kFail, "cuCtxSynchronize:1");
    guard.release();
    EXPECT_ERROR(kUnavailable, "the GPU's work failed", read.add_(1));  // Before it has begun.
  }
  EXPECT_TRUE(written.torn());
  EXPECT_FALSE(read.torn());
  {
    Guard guard = written.write({.repair = true});
    const Variable failing(kFail, "cuCtxSynchronize:1");
    guard.release();
  }
  EXPECT_TRUE(written.torn());
  for (const std::string call : {"cuStreamSynchronize", "cuLaunchKernel"}) {
    written.zero_();
    const Variable failing(kFail, call + ":1");
    EXPECT_ERROR(kUnavailable, "CUDA error 1", written.fill_(1));
    EXPECT_TRUE(written.torn());
  }
}

TEST_P(Gpu, SharingWorksWhereTheKernelsDoNotLoad) {
  SKIP_UNLESS_SIMULATED();
  const Variable failing(kFail, "cuModuleLoadData:209");
  const auto share = [](const Store& s) {
    const Tensor x = s.put("x", std::vector{1, 2}, {.device = "cuda"});
    require(throws([&] { x.add_(1); }, ErrorCode::kUnsupported, "cannot load tensord's kernels"));
    require(!x.torn() && x.version() == 0);
    s.publish("m", {{"a", x.clone()}});
  };
  EXPECT_EQ(worker(share).wait(), 0);
  EXPECT_EQ(elsewhere("m:a"), "[1, 2]");
}

}  // namespace
}  // namespace tensord::test
