// What is particular to C++ in atomic tensors. tests/python/test_atomic.py has the rest.
#include <future>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

class Atomic : public StoreTest {
 protected:
  Tensor t = store.create("t", {4}, DType::kInt64, {.fill = 1, .atomic = true});
};

TEST_F(Atomic, AnExceptionThatLeavesTheGuardUndoesIt) {
  const auto fail_halfway = [&] {
    const Guard guard = t.write();
    t.span<std::int64_t>()[0] = 7;
    t.add_(1);
    throw std::runtime_error("halfway");
  };
  for (int attempt = 0; attempt < 3;
       ++attempt) {  // The later ones use the first one's state again.
    EXPECT_THROW(fail_halfway(), std::runtime_error);
    EXPECT_THAT(t.tolist<int>(), ElementsAre(1, 1, 1, 1));
  }
  EXPECT_EQ(std::tuple(t.atomic(), t.torn(), t.version()), std::tuple(true, false, 0));
}

TEST_F(Atomic, AGuardInADestructorCommitsWhileTheStackUnwinds) {
  struct Counter {
    ~Counter() {
      const Guard guard = tensor.write();
      ++*static_cast<std::int64_t*>(tensor.data_ptr());
    }
    const Tensor& tensor;
  };
  const auto fail = [&] {
    const Counter counter{t};
    throw std::runtime_error("elsewhere");
  };
  EXPECT_THROW(fail(), std::runtime_error);
  EXPECT_THAT(t.tolist<int>(), ElementsAre(2, 1, 1, 1));
}

TEST_F(Atomic, OnlyReleaseCommits) {
  for (const auto end : {&Guard::abandon, &Guard::tear, &Guard::release}) {
    Guard guard = t.write();
    t.add_(1);
    (guard.*end)();
  }
  EXPECT_THAT(t.tolist<int>(), ElementsAre(2, 2, 2, 2));
  EXPECT_EQ(std::pair(t.torn(), t.version()), std::pair(false, 1UL));
}

TEST_F(Atomic, AReaderUndoesADeadWriterWithNoDaemon) {
  const Tensor reader = store.open("t", {.readonly = true});
  Child writer = holder([&] {
    Guard guard = t.write();
    t.fill_(9);
    return guard;
  });
  daemon.kill();
  writer.kill();
  EXPECT_THAT(reader.span<const std::int64_t>(), ElementsAre(1, 1, 1, 1));
  EXPECT_EQ(std::pair(reader.torn(), reader.version()), std::pair(false, 0UL));
  daemon.start();
}

TEST_F(Atomic, EveryWayOfMakingOneTakesTheOption) {
  const TemporaryFolder folder;
  store.save("t", folder / "t.safetensors");
  store.load("loaded", folder / "t.safetensors", {.atomic = true});
  store.publish("published", {{"t", t}}, {.atomic = true});
  store.stage("staged", {{"t", {4}, DType::kInt64}}, {.atomic = true}).commit();
  store.put("put", t, {.atomic = true, .undo_bytes = 100});
  store.put_many({{"one", t}, {"two", t}}, {.atomic = true});
  ASSERT_EQ(store.list().size(), 7);
  for (const Entry& entry : store.list()) {
    EXPECT_TRUE(entry.atomic) << entry.name;
    EXPECT_EQ(entry.undo_bytes, entry.name == "put" ? 128 : getpagesize());
  }
  EXPECT_TRUE(store.bundle("staged").atomic());
  EXPECT_TRUE(store.create(kUnnamed, {1}, DType::kBool, {.atomic = true}).atomic());
  EXPECT_FALSE(t.clone().atomic());
}

TEST_F(Atomic, ThreadsInOneTransactionEachUndoOnlyTheirOwnGuards) {
  constexpr int kRounds = 300;
  Guard outer = t.write();
  const auto count = [&](std::int64_t index) {
    const Tensor mine = t.under(outer)[index];
    for (int round = 0; round < kRounds; ++round) {
      Guard inner = mine.write();
      mine.add_(1);
      if (round % 3 != 0) inner.abandon();
    }
  };
  auto other = std::async(std::launch::async, count, 1);
  count(2);
  other.get();
  EXPECT_THAT(t.tolist<int>(), ElementsAre(1, 1 + kRounds / 3, 1 + kRounds / 3, 1));
  outer.abandon();
  EXPECT_THAT(t.tolist<int>(), ElementsAre(1, 1, 1, 1));
}

}  // namespace
}  // namespace tensord::test
