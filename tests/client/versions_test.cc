// The words for versions and disk in C++. The suites in tests/server have their behaviour.
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

TEST(Versions, AreKeptRolledBackAndServedAfterAPurge) {
  const TemporaryFolder data;
  Daemon daemon({"--data-dir", data.path()});
  const Store store = daemon.connect();
  const std::uint64_t first =
      store.publish("run", {{"w", std::vector{1}}}, {.keep = 2, .persist = true});
  const std::uint64_t second = store.publish("run", {{"w", std::vector{2}}});
  EXPECT_THAT(store.versions("run"), ElementsAre(first, second));
  EXPECT_EQ(store.bundle("run", {.version = first})["w"].item<int>(), 1);
  EXPECT_ERROR(kPermissionDenied, "can only be read", store.bundle("run", {.readonly = false}));
  EXPECT_ERROR(kInvalidArgument, "keep is -1", store.publish("run", {}, {.keep = -1}));
  const std::uint64_t third = store.rollback("run");
  EXPECT_EQ(store.flush("run"), third);

  store.shutdown(true);
  daemon.start();
  EXPECT_TRUE(store.list().at(0).only_on_disk);
  const Bundle back = store.bundle("run");
  EXPECT_EQ(std::pair(back.version(), back["w"].item<int>()), std::pair(third, 1));
}

}  // namespace
}  // namespace tensord::test
