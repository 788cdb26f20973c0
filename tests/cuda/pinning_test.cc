// pin_memory(): what is registered with the driver, and for how long.
#include <thread>

#include "tests/cuda/caller.h"
#include "tests/cuda/fixture.h"

namespace tensord::test {
namespace {

constexpr std::int64_t kLarge = 2 << 20;  // Integers, too many for a slab.

bool is_pinned(const Caller& caller, const void* address) {
  unsigned flags = 0;
  return caller.host_flags(&flags, const_cast<void*>(address)) == CUDA_SUCCESS;
}

bool is_pinned(const Caller& caller, const Tensor& tensor) {
  const auto* const start = static_cast<const std::byte*>(tensor.data_ptr());
  return is_pinned(caller, start) && is_pinned(caller, start + tensor.nbytes() - 1);
}

// Only pinned memory is read as late as that.
void upload_later(const Caller& caller, std::byte* to, const Tensor& from, CUstream stream) {
  caller.hold(stream, is_simulated() ? 5ms : 500ms);
  ok(caller.upload(cuda::to_device(to), from.data_ptr(), sizeof(int), stream));
}

// A GPU tensor's way of sharing does not matter here.
class Pinning : public Gpu {
 protected:
  Tensor on_host(Name name, std::int64_t size, int fill) const {
    return store.create(name, {size}, DType::kInt32, {.fill = fill});
  }
};
INSTANTIATE_TEST_SUITE_P(Sharing, Pinning, testing::Values("ipc"),
                         [](const auto& way) { return way.param; });

TEST_P(Pinning, IsInPlaceAndCanBeRepeated) {
  const Caller caller;
  for (const std::int64_t size : {std::int64_t{3}, kLarge}) {
    const Tensor x = on_host(std::to_string(size), size, 7);
    EXPECT_FALSE(is_pinned(caller, x));
    const Tensor pinned = x.slice(0, 1).pin_memory();
    EXPECT_EQ(pinned.data_ptr(), x.slice(0, 1).data_ptr());
    EXPECT_TRUE(is_pinned(caller, x));
    x.pin_memory();
    store.open(x.name()).pin_memory();
    EXPECT_TRUE(is_pinned(caller, x));
    EXPECT_EQ(x.to("cuda").slice(0, size - 1).item<int>(), 7);
  }
  on_host("empty", 0, 0).pin_memory();
  EXPECT_EQ(integers("on a GPU", {1}, 5).pin_memory().item<int>(), 5);
}

TEST_P(Pinning, LeavesTheNeighboursInASlabAsTheyAre) {
  const Caller caller;
  const auto device = cuda::to_device(caller.new_memory(1 << 20));
  std::vector<Tensor> row;
  row.reserve(8);
  for (int i = 0; i < 8; ++i) row.push_back(on_host(std::to_string(i), 700, i));
  const std::uint64_t used_before = store.status().used_bytes;
  for (const int i : {2, 3, 6}) row[i].pin_memory();
  for (int i = 0; i < 8; ++i) {
    EXPECT_EQ(is_pinned(caller, row[i]), i == 2 || i == 3 || i == 6) << i;
    EXPECT_EQ(caller.upload(device, row[i].data_ptr(), row[i].nbytes(), nullptr), CUDA_SUCCESS);
  }
  EXPECT_EQ(store.status().used_bytes, used_before);
}

TEST_P(Pinning, CoversAReadOnlyBundleThroughAnyMember) {
  const Caller caller;
  int can = 0;
  ok(caller.device_attribute(&can, CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, 0));
  if (can == 0) GTEST_SKIP() << "this GPU cannot register read-only memory";
  store.publish("model", {{"a", std::vector{1, 2}}, {"b", std::vector{3}}}, {.keep = 2});
  const Bundle bundle = store.bundle("model");
  bundle["a"].pin_memory();
  EXPECT_TRUE(is_pinned(caller, bundle["b"]));
  EXPECT_EQ(bundle.pin_memory().version(), bundle.version());
  std::byte* const device = caller.new_memory(4);
  upload_later(caller, device, bundle["b"], caller.new_stream());
  EXPECT_EQ(caller.read(device), 3);
}

TEST_P(Pinning, OutlastsACopyThatIsQueuedAndThenEnds) {
  const Caller caller;
  std::byte* const device = caller.new_memory(4);
  CUstream stream = caller.new_stream();
  for (const std::int64_t size : {std::int64_t{3}, kLarge}) {
    const Tensor neighbour = on_host(kUnnamed, 3, 0);
    const Tensor nines = on_host(kUnnamed, size, 9);
    Tensor x = on_host(kUnnamed, size, 7).pin_memory();
    const void* const address = x.data_ptr();
    upload_later(caller, device, x, stream);
    x = {};
    const Tensor next = nines.clone();  // It would take the place of any other.
    EXPECT_EQ(caller.read(device), 7);
    EXPECT_TRUE(eventually([&] { return !is_pinned(caller, address); }));
  }
}

TEST_P(Pinning, CanBeginAgainWhileTheLastIsEnding) {
  const Variable driver("SIMULATED_CUDA_DRIVER", "free_waits:0");
  const Caller caller;
  const Tensor neighbour = on_host("neighbour", 3, 0);
  on_host("x", 3, 7).pin_memory();
  const StreamScope no_wait(caller.new_stream());
  const Tensor x = store.open("x").pin_memory();
  EXPECT_TRUE(is_pinned(caller, x));
}

TEST_P(Pinning, ThreadsMayRace) {
  const Caller caller;
  const Tensor kept = on_host("x", kLarge, 7);
  on_host("small", 3, 7);
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&] {
        kept.pin_memory();
        for (int round = 0; round < 5; ++round) store.open("small").pin_memory();
      });
    }
  }
  EXPECT_TRUE(is_pinned(caller, kept));
}

TEST_P(Pinning, EndsWhenAStagedBundleIsSealed) {
  const Caller caller;
  StagedBundle staged = store.stage("run", {{"w", {2}, DType::kInt32}}, {.keep = 2});
  const Tensor w = staged.members().pin_memory()["w"];
  EXPECT_TRUE(is_pinned(caller, w));
  staged.commit();
  EXPECT_FALSE(is_pinned(caller, w.pin_memory()));
  const Tensor late = integers(kUnnamed, {2}, 5);
  ok(caller.download(w.data_ptr(), cuda::to_device(late.data_ptr()), w.nbytes(), nullptr));
  ok(caller.wait_for_context());
  EXPECT_THAT(store.bundle("run")["w"].tolist<int>(), ElementsAre(0, 0));
}

TEST_P(Pinning, AMessageStaysAsItWasUntilItsCopyHasRun) {
  constexpr int kMessages = 10;
  const Caller caller;
  std::byte* const device = caller.new_memory(kMessages * sizeof(int));
  CUstream stream = caller.new_stream();
  const Channel channel = store.channel("c", {1 << 18}, DType::kInt32, {.slots = 1}).pin_memory();
  for (int i = 0; i < kMessages; ++i) {
    Slot slot = channel.send();
    EXPECT_TRUE(is_pinned(caller, slot.span<int>().data()));
    slot.span<int>()[0] = i;
    slot.commit();
    const Message message = channel.receive();
    EXPECT_TRUE(is_pinned(caller, message.span<const int>().data()));
    const Tensor view = message.tensor().pin_memory();
    EXPECT_TRUE(i >= 4 || is_pinned(caller, view));  // Later the GPU may be too far behind.
    upload_later(caller, device + i * sizeof(int), view, stream);
  }
  for (int i = 0; i < kMessages; ++i) EXPECT_EQ(caller.read(device + i * sizeof(int)), i);
}

TEST_P(Pinning, KeptMessagesKeepTheirValuesAndReturnTheirBuffers) {
  const Caller caller;
  const Channel channel = store.channel("c", {1}, DType::kInt32, {.slots = 1}).pin_memory();
  const auto pass = [&](int value) {
    Slot slot = channel.send();
    slot.tensor().fill_(value);
    slot.commit();
    return channel.receive().tensor();
  };
  std::vector<Tensor> kept;
  kept.reserve(6);
  for (int i = 0; i < 6; ++i) kept.push_back(pass(i));
  for (int i = 0; i < 6; ++i) EXPECT_EQ(kept[i].item<int>(), i);
  kept.clear();
  EXPECT_TRUE(eventually([&] { return is_pinned(caller, pass(6)); }));
}

TEST_P(Pinning, AForkedChildUsesAndDropsWhatItsParentPinned) {
  std::vector pinned{on_host("small", 3, 7).pin_memory(), on_host("x", kLarge, 7).pin_memory()};
  std::optional channel(store.channel("c", {1}, DType::kInt32).pin_memory());
  Child child([&] {
    channel->send().commit();
    require(channel->receive().tensor().item<int>() == 0);
    for (const Tensor& x : pinned) x.add_(1);
    pinned.clear();
    channel.reset();
  });
  EXPECT_EQ(child.wait(), 0);
  EXPECT_THAT(pinned[0].tolist<int>(), ElementsAre(8, 8, 8));
}

TEST_P(Pinning, SaysWhyItFailsAndCanBeTriedAgain) {
  SKIP_UNLESS_SIMULATED();
  const Tensor x = on_host("x", 3, 7);
  {
    const Variable full("SIMULATED_CUDA_FAIL", "cuMemHostRegister:2");
    EXPECT_ERROR(kOutOfMemory, "pin_memory \"x\": cannot pin 12", x.pin_memory());
  }
  const Variable old_gpu("SIMULATED_CUDA_ATTRIBUTES", "113:0");
  EXPECT_ERROR(kUnsupported, "open it writable", store.open("x", {.readonly = true}).pin_memory());
  EXPECT_TRUE(is_pinned(Caller(), x.pin_memory()));
}

TEST_P(Pinning, MakesNoContextOnAGpuThatIsNotInUse) {
  SKIP_UNLESS_SIMULATED();
  const auto on_the_second = [](const Store& there) {
    const Caller caller(1);
    there.create(kUnnamed, {3}).pin_memory();
    unsigned flags = 0;
    int is_active = 0;
    ok(caller.context_state(0, &flags, &is_active));
    require(is_active == 0);
  };
  EXPECT_EQ(worker(on_the_second).wait(), 0);
}

}  // namespace
}  // namespace tensord::test
