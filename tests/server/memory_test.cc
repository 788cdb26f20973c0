// The budget, and the life of memory.
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

class Memory : public StoreTest {
 protected:
  Memory() : StoreTest({"--memory-limit", "64MiB"}) {}

  Tensor mebibytes(Name name, std::int64_t count, int fill = 0) const {
    return store.create(name, {count * kMiB}, DType::kUInt8, {.fill = fill});
  }

  // With no call to the daemon, which must notice by itself.
  bool all_returns() const {
    return eventually([&] { return daemon.segment_files().empty(); }) &&
           store.status().used_bytes == 0;
  }
};

bool holds_only(const Tensor& tensor, int value) {
  const auto bytes = tensor.span<const std::uint8_t>();
  return std::all_of(bytes.begin(), bytes.end(), [value](int byte) { return byte == value; });
}

TEST_F(Memory, ExistsWhenCreateReturns) {
  mebibytes("a", 5);
  store.create("small", {50'000});
  std::uint64_t allocated = 0;
  for (const std::string& file : daemon.segment_files()) {
    struct stat status {};
    ASSERT_EQ(stat(file.c_str(), &status), 0);
    EXPECT_EQ(status.st_mode & 0777, 0600);
    allocated += status.st_blocks * 512;
  }
  EXPECT_GT(allocated, 5 * kMiB + 200'000);
  EXPECT_EQ(store.status().used_bytes, allocated);
}

TEST_F(Memory, AFullStoreSaysWhatIsNeededAndFree) {
  mebibytes("a", 40);
  const std::uint64_t used = store.status().used_bytes;
  EXPECT_ERROR(kOutOfMemory, "create \"b\": it needs 30.0 MiB but 24.0 MiB of 64.0 MiB is free",
               mebibytes("b", 30));
  EXPECT_ERROR(kOutOfMemory, "30.0 MiB", mebibytes(kUnnamed, 30));
  EXPECT_ERROR(kAlreadyExists, "taken", store.put("a", store.open("a")));
  EXPECT_EQ(store.status().used_bytes, used);
  EXPECT_EQ(store.list().size(), 1);
  store.remove("a");
  EXPECT_TRUE(holds_only(mebibytes("b", 60), 0));
}

TEST_F(Memory, ADeletedTensorStaysWholeAndChargedUntilItsLastViewGoes) {
  Tensor view = mebibytes("a", 8, 7).narrow(0, kMiB, kMiB);
  store.remove("a");
  mebibytes("a", 8, 9);
  store.remove("a");
  EXPECT_TRUE(holds_only(view.add_(1), 8));
  EXPECT_EQ(store.status().unnamed_bytes / kMiB, 8);
  view = Tensor();
  EXPECT_TRUE(all_returns());
}

TEST_F(Memory, AGuardKeepsItUntilReleased) {
  for (int round = 0; round < 200; ++round) {
    Tensor tensor = mebibytes(kUnnamed, 1);
    Guard guard = tensor.write();
    std::jthread dropper([&] { tensor = Tensor(); });
    if (round % 2 == 0) {
      dropper.join();
      EXPECT_EQ(store.status().used_bytes / kMiB, 1);
    }
    guard.release();
    dropper = {};
    ASSERT_EQ(store.status().used_bytes, 0);
  }
}

TEST_F(Memory, AWarmSegmentIsReusedAsNew) {
  const auto inode = [&] {
    struct stat status {};
    return stat(daemon.segment_files().at(0).c_str(), &status) == 0 ? status.st_ino : 0;
  };
  tear(mebibytes("a", 8).fill_(255));
  const auto before = inode();
  store.remove("a");
  EXPECT_EQ(store.status().pooled_bytes / kMiB, 8);
  const Tensor again = mebibytes("b", 8);
  EXPECT_EQ(inode(), before);
  EXPECT_TRUE(holds_only(again, 0));
  EXPECT_FALSE(again.torn());
  EXPECT_EQ(again.version(), 0);
}

TEST_F(Memory, CreatingAndDroppingNeverFillsTheStore) {
  for (int i = 0; i < 60; ++i) mebibytes(kUnnamed, 20 + i % 30, 1);
  for (int i = 0; i < 1000; ++i) store.create(kUnnamed, {50'000});
  EXPECT_TRUE(all_returns());
}

TEST_F(Memory, AnUnnamedTensorLivesAsLongAsAnyHolder) {
  Tensor tensor = mebibytes(kUnnamed, 8, 3);
  Child heir = holder([&] { return tensor.read(); });
  tensor = Tensor();
  EXPECT_EQ(store.status().used_bytes / kMiB, 8);
  heir.kill();
  EXPECT_TRUE(all_returns());
}

TEST_F(Memory, AReferenceKeepsItUntilClaimedEvenAcrossARestart) {
  const std::string reference = mebibytes(kUnnamed, 8, 3).narrow(0, 5, 10).make_reference();
  daemon.kill();
  daemon.start();
  EXPECT_EQ(store.status().unnamed_bytes / kMiB, 8);
  {
    const Tensor claimed = store.claim(reference);
    EXPECT_TRUE(claimed.numel() == 10 && claimed.storage_offset() == 5 && holds_only(claimed, 3));
    EXPECT_TRUE(store.claim(reference).shares_storage(claimed));
  }
  EXPECT_TRUE(all_returns());
  EXPECT_ERROR(kNotFound, "has been freed", store.claim(reference));
  EXPECT_ERROR(kInvalidArgument, "not a reference", store.claim("junk"));
}

TEST_F(Memory, AnUnclaimedReferenceExpires) {
  mebibytes(kUnnamed, 1).make_reference(100ms);
  EXPECT_TRUE(all_returns());
}

TEST_F(Memory, AClientThatDiesBeforeCommitLeavesNothing) {
  const Signal staged;
  Child publisher([&] {
    const StagedBundle bundle = store.stage("model", {{"w", {kMiB}}});
    staged.post();
    sleep_forever();
  });
  staged.await();
  EXPECT_EQ(store.status().unnamed_bytes / kMiB, 4);
  publisher.kill();
  EXPECT_TRUE(all_returns());
  EXPECT_TRUE(store.list().empty());
}

TEST_F(Memory, SlabSpaceIsNeverHandedOutTwice) {
  Tensor keeper = store.create("keeper", {16});
  Tensor old = store.create("x", {256}).fill_(1);
  store.remove("x");
  EXPECT_EQ(store.status().deleted_bytes, 1024);
  store.create("x", {256}).fill_(2);
  EXPECT_EQ(old[255].item<int>(), 1);
  EXPECT_EQ(store.status().segment_count, 1);
  store.remove("x");
  EXPECT_EQ(store.status().stranded_bytes, 1024);
  store.remove("keeper");
  keeper = old = Tensor();
  EXPECT_TRUE(all_returns());
}

TEST_F(Memory, ACopyOnWriteMappingKeepsASmallTensor) {
  const Tensor keeper = store.create("keeper", {1});
  auto copy = store.create("x", {50'000}, DType::kUInt8, {.fill = 7}).map_copy_on_write();
  store.remove("x");
  EXPECT_GT(store.status().used_bytes, 50'000);
  EXPECT_EQ(static_cast<const std::uint8_t*>(copy.get())[25'000], 7);
  copy.reset();
  EXPECT_LT(store.status().used_bytes, 50'000);
}

TEST_F(Memory, NoStorageIsReusedUnderACopyOnWriteMapping) {
  for (const std::int64_t size : {std::int64_t{50'000}, std::int64_t{kMiB}}) {
    const auto copy =
        store.create(kUnnamed, {size}, DType::kUInt8, {.fill = 7}).map_copy_on_write();
    store.create(kUnnamed, {size}, DType::kUInt8, {.fill = 8});
    EXPECT_GT(store.status().used_bytes, size);
    EXPECT_EQ(static_cast<const std::uint8_t*>(copy.get())[size / 2], 7);
  }
}

TEST_F(Memory, NamedAndUnnamedTensorsAndTwoProcessesUseSeparateSlabs) {
  const std::array held = {store.create("a", {1}), store.create(kUnnamed, {1}),
                           store.create(kUnnamed, {1})};
  EXPECT_EQ(store.status().segment_count, 2);
  EXPECT_EQ(Child([&] {
              const Tensor own = store.create(kUnnamed, {1});
              require(store.status().segment_count == 3);
            }).wait(),
            0);
}

TEST_F(Memory, RacingCreatorsAllocateOnce) {
  std::vector<std::jthread> creators(6);
  for (std::jthread& creator : creators) {
    creator = std::jthread(
        [&] { store.create("big", {40 * kMiB}, DType::kUInt8, {.exist_ok = true})[0].add_(1); });
  }
  creators.clear();
  EXPECT_EQ(store.open("big")[0].item<int>(), 6);
}

using ManyNames = StoreTest;

TEST_F(ManyNames, AHundredThousandTensorsNeedFewDescriptorsAndMappings) {
  EXPECT_EQ(Child([&] {
              const rlimit few{64, 64};
              setrlimit(RLIMIT_NOFILE, &few);
              std::vector<Tensor> held;
              held.reserve(100'000);
              for (int i = 0; i < 100'000; ++i)
                held.push_back(store.create(std::to_string(i), {4}));
              require(store.list().size() == held.size() && store.status().segment_count < 40);
              require(held.back().add_(1)[3].item<int>() == 1);
            }).wait(),
            0);
}

TEST_F(Memory, NoDescriptorLeftIsAnErrorThatNamesTheLimit) {
  EXPECT_EQ(Child([&] {
              mebibytes("a", 1);
              rlimit limit{};
              getrlimit(RLIMIT_NOFILE, &limit);
              const rlimit none{3, limit.rlim_max};
              setrlimit(RLIMIT_NOFILE, &none);
              require(throws([&] { store.open("a"); }, ErrorCode::kOutOfMemory, "ulimit -n"));
              setrlimit(RLIMIT_NOFILE, &limit);
              store.open("a");
              setrlimit(RLIMIT_NOFILE, &none);
              require(throws([&] { mebibytes("b", 1); }, ErrorCode::kOutOfMemory, "ulimit -n"));
            }).wait(),
            0);
  store.remove("a");
  EXPECT_TRUE(store.list().empty());
  EXPECT_TRUE(all_returns());
}

}  // namespace
}  // namespace tensord::test
