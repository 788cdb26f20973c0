#include <atomic>
#include <thread>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

class Following : public StoreTest {
 protected:
  std::uint64_t publish(int value) const {
    const std::vector<int> values(1000, value);
    return store.publish("model", {{"a", values}, {"b", values}}, {.keep = 3});
  }

  // A negative value is a bad version.
  Latest<const Bundle> follow() {
    const auto make = [](const Bundle& bundle) {
      if (value_of(bundle) < 0) throw std::runtime_error("it is negative");
      return std::make_shared<const Bundle>(bundle);
    };
    return store.latest("model", make, [this](const std::string&) { ++warnings; });
  }

  static int value_of(const Bundle& bundle) { return bundle["a"][0].item<int>(); }
  static bool reaches(const Latest<const Bundle>& live, int value) {
    return eventually([&] { return live.version() && value_of(*live.get()) == value; });
  }

  std::atomic<int> warnings{0};
};

TEST_F(Following, ARequestKeepsItsVersionWhileNewOnesCome) {
  const Latest live = follow();
  EXPECT_ERROR(kTimeout, "published", live.get(10ms));
  EXPECT_EQ(live.version(), std::nullopt);
  std::jthread requests([&] {
    for (int last = 0; last < 50;) {
      const auto model = live.get();
      ASSERT_GE(value_of(*model), last);
      last = value_of(*model);
      ASSERT_EQ((*model)["b"][-1].item<int>(), last);
    }
  });
  std::uint64_t version = 0;
  for (int value = 1; value <= 50; ++value) version = publish(value);
  requests.join();
  EXPECT_EQ(live.version(), version);

  const auto kept = live.get();
  live.close();
  EXPECT_ERROR(kClosed, "closed", live.get());
  EXPECT_EQ(value_of(*kept), 50);
  EXPECT_EQ(kept.use_count(), 1);
}

TEST_F(Following, ABadVersionLeavesTheLastGoodOne) {
  publish(-1);
  const Latest early = follow();
  EXPECT_ERROR(kUnavailable, "it is negative", early.get());
  publish(1);
  EXPECT_TRUE(reaches(early, 1));
  publish(-2);
  EXPECT_TRUE(eventually([&] { return warnings == 2; }));
  EXPECT_EQ(value_of(*early.get()), 1);
  EXPECT_EQ(value_of(*follow().get()), 1);  // From the kept versions.

  store.create("tensor", {1});
  EXPECT_ERROR(kInvalidArgument, "bundle",
               store.latest("tensor", [](const Bundle&) { return std::make_unique<int>(); }));
}

TEST_F(Following, OutlastsADeletionAndTheDaemon) {
  publish(1);
  const Latest live = follow();
  EXPECT_TRUE(reaches(live, 1));
  store.remove("model");
  daemon.kill();
  EXPECT_EQ(value_of(*live.get()), 1);
  daemon.start();
  for (const int value : {2, 3, 4}) publish(value);
  EXPECT_TRUE(reaches(live, 4));

  // As after a reboot, versions then count from 1 again.
  store.shutdown(true);
  daemon.process().wait();
  std::filesystem::remove(daemon.socket() + ".purged");
  daemon.start();
  const std::uint64_t before = live.version().value();
  EXPECT_LT(publish(5), before);
  EXPECT_TRUE(reaches(live, 5));
}

// TSan does not support threads in the child of a process that has some.
#ifndef __SANITIZE_THREAD__
TEST_F(Following, GoesOnInAForkedChild) {
  publish(1);
  const Latest live = follow();
  EXPECT_TRUE(reaches(live, 1));
  Child child([&] {
    require(reaches(live, 2));
    live.close();
  });
  publish(2);
  EXPECT_EQ(child.wait(), 0);
  EXPECT_TRUE(reaches(live, 2));
}
#endif

}  // namespace
}  // namespace tensord::test
