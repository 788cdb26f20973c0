// Kills the daemon, and then a trainer, between each two steps of a save, a background write, a
// rollback, a reading back and a deletion. Each time it looks both at memory and, as after a
// reboot, at the disk alone.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "tests/support/crash_points.h"
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;
using testing::AnyOf;
using testing::IsSupersetOf;

constexpr std::int64_t kElements = 3 * kMiB / 8;  // Two pieces of a file.

std::uint64_t save(const Store& store, int value) {
  return store.publish(
      "run", {{"w", std::vector(kElements, value)}},
      {.metadata = {{"value", std::to_string(value)}}, .keep = 2, .persist = true});
}

// -1 unless it is whole.
int value_of(const Bundle& bundle) {
  const int value = std::stoi(bundle.metadata().at("value"));
  return std::ranges::count(bundle["w"].span<const int>(), value) == kElements ? value : -1;
}

std::vector<int> kept_values(const Store& store) {
  std::vector<int> values;
  if (store.list().empty()) return values;
  for (const std::uint64_t version : store.versions("run"))
    values.push_back(value_of(store.bundle("run", {.version = version})));
  return values;
}

class DiskCrashPoints : public testing::Test {
 protected:
  // What a reboot would leave now, with the daemon dead.
  std::vector<int> values_on_disk() const {
    const TemporaryFolder copy;
    fs::copy(data.path(), copy.path());
    const Daemon rebooted({"--data-dir", copy.path()});
    const std::vector<int> values = kept_values(rebooted.connect());
    EXPECT_THAT(rebooted.log(), testing::Not(HasSubstr("error")));
    EXPECT_EQ(std::distance(fs::directory_iterator(copy.path()), {}), values.size());
    return values;
  }

  // Runs `prepare`, then `change` with a daemon that dies at each of its points in turn, and then
  // `check` with what was on disk at that moment. The next daemon lets `change` finish.
  std::set<std::string> at_each_point(const std::function<void()>& prepare,
                                      const std::function<void()>& change,
                                      const std::function<void(const std::vector<int>&)>& check) {
    std::set<std::string> points;
    for (int point = 1; !HasFailure(); ++point) {
      prepare();
      start_hooked(daemon, {{"TENSORD_TEST_CRASH_AT", std::to_string(point)}}, false);
      Child client(change);
      require(eventually([&] { return daemon.process().has_ended() || client.has_ended(); }));
      daemon.process().kill();
      const std::string log = daemon.log();
      SCOPED_TRACE(point_in(log));
      const std::vector<int> on_disk = values_on_disk();
      daemon.start();
      EXPECT_EQ(client.wait(), 0);
      check(on_disk);
      EXPECT_THAT(daemon.log(), testing::Not(HasSubstr("error")));
      if (!store.list().empty()) store.remove("run");
      EXPECT_TRUE(eventually([&] { return store.status().used_bytes == 0; }));
      EXPECT_TRUE(fs::is_empty(data.path()));
      if (log.find("crashed where") == std::string::npos) break;
      points.insert(point_in(log));
    }
    return points;
  }

  void save_two() const {
    for (const int value : {1, 2}) save(store, value);
    store.flush("run");
  }

  TemporaryFolder data;
  Daemon daemon{{"--data-dir", data.path()}};
  Store store = connect(daemon.socket(), {.timeout = 120s});
};

TEST_F(DiskCrashPoints, OfASaveAndItsWrite) {
  const auto change = [&] {
    const std::uint64_t version = save(store, 3);
    require(store.flush("run") == version);
  };
  const auto check = [&](const std::vector<int>& on_disk) {
    EXPECT_THAT(on_disk, ElementsAre(AnyOf(2, 3)));
    EXPECT_THAT(kept_values(store), ElementsAre(2, 3));
  };
  EXPECT_THAT(at_each_point([&] { save_two(); }, change, check),
              IsSupersetOf({"a change is written", "a change is committed",
                            "a piece of a bundle is written", "a bundle's file is synced",
                            "a bundle's file is in place"}));
}

TEST_F(DiskCrashPoints, OfARollback) {
  std::vector<Bundle> held;
  const auto prepare = [&] {
    save_two();
    for (const std::uint64_t version : store.versions("run"))
      held.push_back(store.bundle("run", {.version = version}));
  };
  const auto check = [&](const std::vector<int>& on_disk) {
    EXPECT_THAT(on_disk, ElementsAre(AnyOf(2, 1)));
    EXPECT_THAT(kept_values(store), ElementsAre(2, 1));
    EXPECT_TRUE(held[0].stale() && held[1].stale() && !store.bundle("run").stale());
    held.clear();
  };
  EXPECT_THAT(at_each_point(
                  prepare, [&] { store.rollback("run"); }, check),
              IsSupersetOf({"a change is written", "a change is committed"}));
}

TEST_F(DiskCrashPoints, OfAReadingBack) {
  std::uint64_t version = 0;
  const auto prepare = [&] {
    version = save(store, 1);
    store.shutdown(true);
    daemon.start();
  };
  const auto check = [&](const std::vector<int>& on_disk) {
    EXPECT_THAT(on_disk, ElementsAre(1));
    EXPECT_THAT(store.versions("run"), ElementsAre(version));
  };
  EXPECT_THAT(at_each_point(
                  prepare, [&] { require(value_of(store.bundle("run")) == 1); }, check),
              IsSupersetOf({"a piece of a bundle is read back", "a bundle is read back",
                            "a change is committed"}));
}

TEST_F(DiskCrashPoints, OfADeletion) {
  const auto check = [&](const std::vector<int>& on_disk) {
    EXPECT_THAT(on_disk, testing::Each(2));
    EXPECT_THAT(store.list(), testing::IsEmpty());
  };
  EXPECT_THAT(at_each_point([&] { save_two(); }, [&] { store.remove("run"); }, check),
              IsSupersetOf({"a bundle's file is removed", "a change is committed"}));
}

TEST_F(DiskCrashPoints, OfATrainer) {
  const TemporaryFolder folder;
  int point = 1;
  for (int status = -SIGKILL; status != 0; ++point) {
    save_two();
    status = Child([&] {
               dup2(creat((folder / "log").c_str(), 0600), STDERR_FILENO);
               set_variables({{"TENSORD_TEST_CRASH_AT", std::to_string(point)}});
               save(store, 3);
             }).wait();
    ASSERT_THAT(status, AnyOf(0, -SIGKILL));
    const bool is_saved =
        status == 0 || point_in(read_file(folder / "log")) == "a client has committed";
    EXPECT_THAT(kept_values(store), is_saved ? ElementsAre(2, 3) : ElementsAre(1, 2));
    store.flush("run");
    EXPECT_THAT(values_on_disk(), ElementsAre(is_saved ? 3 : 2));
  }
  EXPECT_GT(point, 4);
}

}  // namespace
}  // namespace tensord::test
