// Kills the daemon, and then a client, between each two steps of create, publish and delete.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "shm/format.h"
#include "tests/support/crash_points.h"
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using CrashPoints = StoreTest;

// Large enough for a segment of its own, which the next one can reuse.
std::uint64_t publish(const Store& store, int value) {
  return store.publish("model", {{"w", std::vector(kMiB, value)}},
                       {.metadata = {{"value", std::to_string(value)}}});
}

bool is_whole(const Bundle& bundle) {
  const std::span<const int> values = bundle["w"].span<const int>();
  return std::count(values.begin(), values.end(), std::stoi(bundle.metadata().at("value"))) == kMiB;
}

// Each call must succeed, and count exactly once.
void change_everything(const Store& store) {
  const std::uint64_t first = publish(store, 1);
  std::optional<Bundle> old = store.bundle("model");
  require(publish(store, 2) == first + 1 && old->stale() && is_whole(*old), "the second version");
  old.reset();
  store.create("small", {2}, DType::kInt8, {.fill = 5});
  store.create("doomed", {kMiB});
  store.channel("channel", {2}, DType::kInt8).send().commit();
  store.remove("doomed");
  require(publish(store, 3) == first + 6, "the third version");
}

void expect_nothing_left(const Daemon& daemon, const Store& store) {
  for (const Entry& entry : store.list()) store.remove(entry.name);
  EXPECT_TRUE(eventually([&] { return store.status().used_bytes == 0; }));
  EXPECT_EQ(store.status().pooled_bytes == 0, daemon.segment_files().empty());
}

TEST_F(CrashPoints, OfTheDaemon) {
  std::set<std::string> points;
  for (int point = 1;; ++point) {
    start_hooked(daemon, {{"TENSORD_TEST_CRASH_AT", std::to_string(point)}});
    Child client([&] { change_everything(store); });
    ASSERT_TRUE(eventually([&] { return daemon.process().has_ended() || client.has_ended(); }));
    daemon.process().kill();
    const std::string log = daemon.log();
    const bool crashed = log.find("crashed where") != std::string::npos;
    SCOPED_TRACE(point_in(log));
    daemon.start();
    ASSERT_EQ(client.wait(), 0);
    ASSERT_EQ(store.list().size(), 3);
    EXPECT_THAT(store.open("small").tolist<int>(), ElementsAre(5, 5));
    EXPECT_TRUE(is_whole(store.bundle("model")) && !store.bundle("model").stale());
    EXPECT_EQ(store.channel("channel").status().pending, 1);
    EXPECT_THAT(daemon.log(), testing::Not(HasSubstr("error")));
    expect_nothing_left(daemon, store);
    daemon.kill();
    daemon.start();
    ASSERT_THAT(daemon.segment_files(), testing::IsEmpty());
    if (!crashed) break;
    points.insert(point_in(log));
  }
  EXPECT_THAT(points,
              ElementsAre("a change is applied", "a change is committed", "a change is written",
                          "a file is created", "a segment is allocated", "a segment is forgotten",
                          "a segment is recorded", "a tensor is filled", "a warm file is renamed"));
}

// What clients are told about lost names, in all the segments' files: how many headers are retired,
// and which cells.
std::pair<int, std::vector<std::uint32_t>> retired_in(const Daemon& daemon) {
  std::pair<int, std::vector<std::uint32_t>> retired;
  for (const std::string& file : daemon.segment_files()) {
    const std::string bytes = read_file(file);
    const auto word = [&](std::size_t offset) {
      std::uint32_t value = 0;
      bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
      return value;
    };
    retired.first += word(offsetof(shm::Header, retired)) != 0 ? 1 : 0;
    for (std::uint32_t i = 0; i < word(offsetof(shm::Header, lock_count)); ++i) {
      if (word(shm::kLocksOffset + i * sizeof(shm::LockCell) + offsetof(shm::LockCell, retired)) !=
          0)
        retired.second.push_back(i);
    }
  }
  return retired;
}

TEST_F(CrashPoints, ATensorIsRetiredExactlyIfItHasLostItsName) {
  const TemporaryFolder folder;
  write_file(folder / "hold", "");
  std::vector<Tensor> held = {store.create("kept", {}), store.create(kUnnamed, {kMiB})};
  for (const char* name : {"1", "2", "3", "4"}) held.push_back(store.create(name, {}));
  for (const char* name : {"5", "6", "7"}) held.push_back(store.create(name, {kMiB}));
  const auto dying_where = [&](const char* point, const char* name) {
    start_hooked(daemon,
                 {{"TENSORD_TEST_WAIT_AT", point}, {"TENSORD_TEST_WAIT_FILE", folder / "hold"}});
    {
      const Child client([&] { store.remove(name); });
      require(eventually([&] { return daemon.log().find("waiting where") != std::string::npos; }));
    }
    daemon.kill();
    daemon.start();
    return retired_in(daemon);
  };
  using testing::Pair;
  store.remove("1");
  store.put("2", 0, {.overwrite = true});
  EXPECT_THAT(retired_in(daemon), Pair(0, ElementsAre(1, 2)));
  store.remove("5");
  store.put("6", 0, {.overwrite = true});
  EXPECT_THAT(retired_in(daemon), Pair(2, ElementsAre(1, 2)));
  EXPECT_THAT(dying_where("a change is written", "3"), Pair(2, ElementsAre(1, 2)));
  EXPECT_THAT(dying_where("a change is committed", "4"), Pair(2, ElementsAre(1, 2, 4)));
  EXPECT_THAT(dying_where("a change is written", "7"), Pair(2, ElementsAre(1, 2, 4)));
  EXPECT_THAT(dying_where("a change is committed", "7"), Pair(3, ElementsAre(1, 2, 4)));
}

TEST_F(CrashPoints, TheNextDaemonTellsAReplacementFromADeletion) {
  const TemporaryFolder folder;
  write_file(folder / "hold", "");
  const auto dying_after = [&](const std::function<void()>& change) {
    start_hooked(daemon, {{"TENSORD_TEST_WAIT_AT", "a change is committed"},
                          {"TENSORD_TEST_WAIT_FILE", folder / "hold"}});
    {
      const Child client(change);
      require(eventually([&] { return daemon.log().find("waiting where") != std::string::npos; }));
    }
    daemon.kill();
    daemon.start();
  };
  const Tensor replaced = store.create("replaced", {});
  const Tensor deleted = store.create("deleted", {});
  dying_after([&] { store.put("replaced", 0, {.overwrite = true}); });
  dying_after([&] { store.remove("deleted"); });
  EXPECT_ERROR(kConflict, "has been replaced", replaced.add_(1));
  EXPECT_TRUE(deleted.add_(1).stale());
}

TEST_F(CrashPoints, ManyNamesChangeAllOrNoneAndOnce) {
  const auto put_all = [&](int value) {
    const std::vector large(kMiB, value);
    return store.put_many({{"a", value}, {"b", large}, {"c", value}}, {.overwrite = true});
  };
  bool crashed = true;
  for (int point = 1; crashed; ++point) {
    const std::vector<Tensor> old = put_all(0);
    const std::uint64_t before = store.publish("clock", {});
    start_hooked(daemon, {{"TENSORD_TEST_CRASH_AT", std::to_string(point)}});
    Child client([&] { put_all(1); });
    ASSERT_TRUE(eventually([&] { return daemon.process().has_ended() || client.has_ended(); }));
    daemon.process().kill();
    crashed = daemon.log().find("crashed where") != std::string::npos;
    SCOPED_TRACE(point_in(daemon.log()));
    daemon.start();
    ASSERT_EQ(client.wait(), 0);
    EXPECT_EQ(store.publish("clock", {}), before + 4);
    for (const Tensor& tensor : store.open_many({"a", "b", "c"}))
      EXPECT_EQ(tensor.view({-1}).tolist<int>().back(), 1);
    for (const Tensor& tensor : old) EXPECT_ERROR(kConflict, "has been replaced", tensor.add_(1));
  }
}

TEST_F(CrashPoints, OfAPublisher) {
  const TemporaryFolder folder;
  std::vector<std::string> points;
  publish(store, 0);
  for (int point = 1;; ++point) {
    const int status = Child([&] {
                         dup2(creat((folder / "log").c_str(), 0600), STDERR_FILENO);
                         set_variables({{"TENSORD_TEST_CRASH_AT", std::to_string(point)}});
                         publish(store, point);
                       }).wait();
    if (status == 0) break;
    ASSERT_EQ(status, -SIGKILL);
    points.push_back(point_in(read_file(folder / "log")));
    const Bundle bundle = store.bundle("model");
    EXPECT_TRUE(is_whole(bundle));
    EXPECT_EQ(bundle.metadata().at("value"),
              points.back() == "a client has committed" ? std::to_string(point) : "0");
  }
  EXPECT_THAT(points, ElementsAre("a client has allocated", "a client has attached",
                                  "a client has filled", "a client has committed"));
  expect_nothing_left(daemon, store);
}

TEST_F(CrashPoints, OfTheFirstStart) {
  store.shutdown(true);
  start_hooked(daemon, {{"TENSORD_TEST_CRASH_AT", "1"}}, false);
  EXPECT_EQ(daemon.process().wait(), -SIGKILL);
  EXPECT_EQ(point_in(daemon.log()), "a new catalog is written");
  daemon.start();
  EXPECT_THAT(daemon.log(), testing::Not(HasSubstr("error")));
  change_everything(store);
}

TEST_F(CrashPoints, SigtermLetsARunningCallFinish) {
  const TemporaryFolder folder;
  write_file(folder / "hold", "");
  start_hooked(daemon, {{"TENSORD_TEST_WAIT_AT", "a tensor is filled"},
                        {"TENSORD_TEST_WAIT_FILE", folder / "hold"}});
  const Child client([&] { connect(daemon.socket()).create("x", {}, DType::kInt8, {.fill = 5}); });
  ASSERT_TRUE(eventually([&] { return daemon.log().find("waiting where") != std::string::npos; }));
  kill(client.pid(), SIGSTOP);  // So that it cannot retry with the next daemon.
  kill(daemon.process().pid(), SIGTERM);
  ASSERT_TRUE(eventually([&] {
    return static_cast<bool>(throws([&] { connect(daemon.socket(), {.timeout = kNoWait}); },
                                    ErrorCode::kUnavailable, "is stopping"));
  }));
  std::filesystem::remove(folder / "hold");
  EXPECT_EQ(daemon.process().wait(), 0);
  daemon.start();
  EXPECT_EQ(store.open("x").item<int>(), 5);
}

}  // namespace
}  // namespace tensord::test
