// Names: create, put, open, list and delete.
#include "tests/support/store_test.h"

#include <thread>

namespace tensord::test {
namespace {

using Names = StoreTest;

TEST_F(Names, AnotherConnectionSeesTheSameMemory) {
  const Tensor made = store.create("w", {2, 3});
  made.at<float>({1, 2}) = 7;
  const Tensor opened = daemon.connect().open("w");
  EXPECT_EQ(opened.shape(), (Shape{2, 3}));
  EXPECT_EQ(opened.data_ptr(), made.data_ptr());
  EXPECT_THAT(opened.tolist<float>(), ElementsAre(0, 0, 0, 0, 0, 7));
  EXPECT_TRUE(opened.shares_storage(made));
}

TEST_F(Names, EveryDTypeIsCreatedFilledAndAligned) {
  for (int number = 1; number <= 17; ++number) {
    const auto dtype = static_cast<DType>(number);
    for (const std::int64_t count : {std::int64_t{3}, kMiB / 2 + 1}) {
      const std::string name = std::string(to_string(dtype)) + std::to_string(count);
      for (const Name how : {Name(name), Name(kUnnamed)}) {
        const Tensor tensor = store.create(how, {count}, dtype, {.fill = 1});
        EXPECT_EQ(tensor.dtype(), dtype);
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.data_ptr()) % 64, 0);
        EXPECT_TRUE(tensor.tolist<double>() == std::vector<double>(count, 1)) << name;
      }
    }
  }
}

TEST_F(Names, ScalarEmptyAndDeepTensorsAreOrdinary) {
  EXPECT_EQ(store.create("scalar", {}).add_(2).item(), Scalar(2.0));
  const Tensor a = store.create("a", {2, 0, 3});
  const Tensor b = store.create("b", {0});
  EXPECT_EQ(a.add_(1).numel(), 0);
  EXPECT_FALSE(a.shares_storage(b));
  EXPECT_EQ(store.create("deep", Shape(32, 1)).add_(1).item<int>(), 1);
}

TEST_F(Names, BadRequestsNameTheCauseAndChangeNothing) {
  EXPECT_ERROR(kInvalidArgument, "empty", store.create("", {1}));
  EXPECT_ERROR(kInvalidArgument, "':'", store.create("a:b", {1}));
  EXPECT_ERROR(kInvalidArgument, "control character", store.create("a\nb", {1}));
  EXPECT_ERROR(kInvalidArgument, "UTF-8", store.create("\xff", {1}));
  EXPECT_ERROR(kInvalidArgument, "the limit is 255", store.create(std::string(256, 'x'), {1}));
  EXPECT_ERROR(kInvalidArgument, "negative", store.create("x", {2, -1}));
  EXPECT_ERROR(kInvalidArgument, "overflows", store.create("x", {1LL << 32, 1LL << 32}));
  EXPECT_ERROR(kInvalidArgument, "the limit is 32", store.create("x", Shape(33, 1)));
  EXPECT_ERROR(kInvalidArgument, "no dtype", store.create("x", {1}, static_cast<DType>(99)));
  EXPECT_ERROR(kInvalidArgument, "does not fit",
               store.create("x", {1}, DType::kInt8, {.fill = 128}));
  EXPECT_ERROR(kUnsupported, "CUDA is unavailable",
               store.create("x", {1}, DType::kInt8, {.device = "cuda:1"}));
  EXPECT_ERROR(kUnsupported, "CUDA is unavailable",
               store.create(kUnnamed, {1}, DType::kInt8, {.device = "cuda"}));
  EXPECT_ERROR(kInvalidArgument, "unknown device", Device("gpu"));
  EXPECT_ERROR(kOutOfMemory, "--memory-limit", store.create("x", {1LL << 50}));
  EXPECT_ERROR(kNotFound, "open \"x\"", store.open("x"));
  EXPECT_ERROR(kNotFound, "delete \"x\"", store.remove("x"));
  EXPECT_TRUE(store.list().empty());
  EXPECT_EQ(store.status().used_bytes, 0);
  EXPECT_TRUE(daemon.segment_files().empty());
}

TEST_F(Names, AreNeverPaths) {
  for (const char* name : {"../../x", "/", ".", "naïve 名前", "50%20"}) {
    store.create(name, {1}).fill_(3);
    EXPECT_EQ(store.open(name).item<int>(), 3);
    EXPECT_ERROR(kAlreadyExists, name, store.create(name, {1}));
  }
}

TEST_F(Names, ExistOkNeedsTheSameLayoutAndKeepsTheContents) {
  store.create("w", {2}).fill_(5);
  EXPECT_THAT(store.create("w", {2}, DType::kFloat32, {.fill = 1, .exist_ok = true}).tolist<int>(),
              ElementsAre(5, 5));
  EXPECT_ERROR(kAlreadyExists, "shape [2]",
               store.create("w", {3}, DType::kFloat32, {.exist_ok = true}));
  EXPECT_ERROR(kAlreadyExists, "float32",
               store.create("w", {2}, DType::kInt32, {.exist_ok = true}));
}

TEST_F(Names, PutCopiesAnyStridesAndOverwriteLeavesHoldersTheOldStorage) {
  const std::vector<std::int32_t> values = {1, 2, 3, 4, 5, 6};
  const Tensor old = store.put("x", ArrayView(values, {2, 3}));
  EXPECT_EQ(old.dtype(), DType::kInt32);
  EXPECT_ERROR(kAlreadyExists, "taken", store.put("x", values));
  store.put("x", ArrayView(&values[5], DType::kInt32, {3}, {-2}), {.overwrite = true});
  EXPECT_THAT(store.open("x").tolist<int>(), ElementsAre(6, 4, 2));
  EXPECT_EQ(old.tolist<int>(), values);
  EXPECT_THAT(store.put(kUnnamed, old.t()).tolist<int>(), ElementsAre(1, 4, 2, 5, 3, 6));
  EXPECT_EQ(store.put("number", 2.5).item(), Scalar(2.5));
  EXPECT_ERROR(kInvalidArgument, "cannot hold 6", ArrayView(values, {4}));
  EXPECT_ERROR(kInvalidArgument, "null", store.put("y", ArrayView(nullptr, DType::kInt32, {1})));
}

TEST_F(Names, OpenWaitsForTheName) {
  EXPECT_ERROR(kTimeout, "did not appear", store.open("late", {.timeout = 20ms}));
  Child waiter([&] { require(store.open("late", {.timeout = kForever}).item<int>() == 9); });
  ASSERT_TRUE(eventually([&] { return waiter.is_asleep(); }));
  store.create("late", {}, DType::kInt32, {.fill = 9});
  EXPECT_EQ(waiter.wait(), 0);
}

TEST_F(Names, ListIsSortedFilteredAndPaged) {
  for (int i = 0; i < 4100; ++i) store.create("n/" + std::to_string(10000 + i), {});
  store.create("m", {2, 3}, DType::kInt16);
  store.create("o", {});
  const std::vector<Entry> some = store.list("n/");
  ASSERT_EQ(some.size(), 4100);
  for (int i = 0; i < 4100; ++i) ASSERT_EQ(some[i].name, "n/" + std::to_string(10000 + i));
  const Entry first = store.list().at(0);
  EXPECT_EQ(std::tie(first.name, first.nbytes, first.dtype, first.shape),
            std::tuple("m", 12, DType::kInt16, Shape{2, 3}));
  EXPECT_EQ(store.status().tensor_count, 4102);
}

TEST_F(Names, ContainsKnowsNamesAndKeys) {
  store.create("weights", {});
  store.publish("model", {{"w", store.open("weights")}});
  for (const char* const name : {"weights", "model", "model:w"}) EXPECT_TRUE(store.contains(name));
  for (const char* const name : {"weight", "model:x", "weights:w", "none:w", "", "\xff"})
    EXPECT_FALSE(store.contains(name)) << name;
}

TEST_F(Names, ReadOnlyHandlesFollowTheDataAndRefuseWrites) {
  const Tensor writable = store.create("w", {2});
  const Tensor reader = store.open("w", {.readonly = true});
  writable.fill_(4);
  EXPECT_EQ(reader.span<const float>()[1], 4);
  EXPECT_ERROR(kPermissionDenied, "read-only", reader.add_(1));
  EXPECT_ERROR(kPermissionDenied, "read-only", reader[0].write());
  EXPECT_ERROR(kPermissionDenied, "read-only", reader.span<float>());
  EXPECT_NE(Child([&] { *static_cast<volatile float*>(reader.data_ptr()) = 1; }).wait(), 0);
  EXPECT_THAT(writable.tolist<int>(), ElementsAre(4, 4));
}

TEST_F(Names, OneStoreServesManyThreads) {
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int t = 0; t < 8; ++t) {
    threads.emplace_back([&, t] {
      for (int i = 0; i < 50; ++i) {
        const std::string name = std::to_string(t) + "/" + std::to_string(i);
        store.create(name, {4}, DType::kInt32, {.fill = t * 100 + i});
        EXPECT_EQ((store.open(name) + 1)[3].item<int>(), t * 100 + i + 1);
        store.create("shared", {}, DType::kInt32, {.exist_ok = true}).add_(1);
        store.remove(name);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(store.open("shared").item<int>(), 400);
}

}  // namespace
}  // namespace tensord::test
