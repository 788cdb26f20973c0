// The daemon's limits, and clients that stall.
#include <sys/resource.h>
#include <sys/socket.h>

#include <thread>

#include "os/socket.h"
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using namespace std::string_literals;

Fd dial(const Daemon& daemon, bool fd_socket) {
  return fd_socket ? connect_to(fd_socket_path(daemon.socket()), SOCK_SEQPACKET, Deadline(60s))
                   : connect_to(daemon.socket(), SOCK_STREAM, Deadline(60s));
}

// A process that opens that many connections, and says nothing on them.
Child hog(const Daemon& daemon, int count) {
  const Signal done;
  Child child([&] {
    for (int i = 0; i < count; ++i) dial(daemon, i % 2 == 0).release();
    done.post();
    sleep_forever();
  });
  done.await();
  return child;
}

bool works(const Daemon& daemon) {
  try {
    return daemon.connect().create(kUnnamed, {kMiB}).numel() == kMiB;
  } catch (const Error&) {
    return false;
  }
}

TEST(Limits, OnNames) {
  Daemon daemon({"--max-names", "4"});
  const Store store = daemon.connect();
  for (const char* name : {"a", "b", "c", "d"}) store.create(name, {});
  daemon.kill();
  daemon.start();
  EXPECT_ERROR(kOutOfMemory, "limit of 4 names is reached; delete some, or raise --max-names",
               store.create("e", {}));
  EXPECT_ERROR(kOutOfMemory, "--max-names", store.publish("e", {}));
  EXPECT_ERROR(kOutOfMemory, "--max-names", store.channel("e", {}, DType::kInt8));
  store.put("a", 1, {.overwrite = true});
  store.remove("b");
  EXPECT_ERROR(kOutOfMemory, "--max-names", store.put_many({{"e", 1}, {"f", 1}}));
  EXPECT_ERROR(kInvalidArgument, "\"e\": the name is given twice",
               store.put_many({{"e", 1}, {"e", 2}}));
  store.create("e", {});
}

TEST(Limits, OnDescriptions) {
  const Daemon daemon({"--memory-limit", "120MiB"});
  const Store store = daemon.connect();
  const auto publish = [&](int name, std::size_t bytes) {
    store.publish(std::to_string(name), {}, {.metadata = {{"", std::string(bytes, 'x')}}});
  };
  EXPECT_ERROR(kInvalidArgument, "metadata is larger than the limit of 16.0 MiB",
               publish(0, 16 * kMiB + 1));
  std::vector<MemberSpec> members(4'000'001);
  EXPECT_ERROR(kInvalidArgument, "the limit is 4000000", store.stage("m", members));
  members.resize(530'000);
  for (int i = 0; MemberSpec & member : members)
    member.key = std::to_string(i++) + std::string(1000, 'k');
  const Daemon roomy;
  EXPECT_ERROR(kInvalidArgument, "the limit is 512.0 MiB",
               roomy.connect().stage("m", members).commit());
  // Metadata counts twice: it is in the daemon, and in the catalog.
  for (int name = 0; name < 3; ++name) publish(name, 16 * kMiB);
  EXPECT_ERROR(kOutOfMemory, "of 120.0 MiB is free", publish(3, 16 * kMiB));
  store.remove("1");
  publish(3, 16 * kMiB);
}

TEST(Limits, OnWaitingCalls) {
  const Daemon daemon({"--max-waiting-calls", "4"});
  const Store store = daemon.connect();
  const auto is_full = [&] {
    return static_cast<bool>(throws([&] { store.open("y", {.timeout = 1us}); },
                                    ErrorCode::kOutOfMemory, "raise --max-waiting-calls"));
  };
  const auto wait = [&] {
    while (throws([&] { store.open("x", {.timeout = kForever}); }, ErrorCode::kOutOfMemory, "")) {
    }
  };
  std::array waiters = {Child(wait), Child(wait), Child(wait), Child(wait)};
  ASSERT_TRUE(eventually(is_full));
  EXPECT_ERROR(kOutOfMemory, "limit of 4 waiting",
               store.watch("", [](const Event&) { return true; }));
  EXPECT_EQ(store.open(store.create("other", {}).name(), {.timeout = 1s}).numel(), 1);
  waiters[0].kill();
  EXPECT_TRUE(eventually([&] { return !is_full(); }));
  store.create("x", {});
  EXPECT_EQ(waiters[1].wait(), 0);
}

TEST(Limits, OnConnections) {
  const Daemon daemon({"--max-connections", "20"});
  const Store early = daemon.connect();
  Child first = hog(daemon, 100);
  EXPECT_TRUE(eventually([&] { return works(daemon); })) << "one process must not take them all";
  Child second = hog(daemon, 100);
  Child third = hog(daemon, 100);
  constexpr std::string_view kReason =
      "limit of 20 connections is reached; raise --max-connections";
  EXPECT_TRUE(eventually([&] {
    return static_cast<bool>(throws([&] { daemon.connect(); }, ErrorCode::kOutOfMemory, kReason));
  }));
  EXPECT_TRUE(early.list().empty());
  EXPECT_ERROR(kOutOfMemory, kReason, early.create("x", {}));  // On the fd socket.
  EXPECT_TRUE(early.list().empty());
  second.kill();
  third.kill();
  EXPECT_TRUE(eventually([&] { return works(daemon); }));
  EXPECT_TRUE(eventually(
      [&] { return !throws([&] { early.create("x", {}); }, ErrorCode::kOutOfMemory, ""); }));
}

TEST(Limits, ConnectionsLeaveADaemonWithFewDescriptorsEnoughToWork) {
  Daemon daemon;
  daemon.kill();
  daemon.start([] {
    const rlimit few{64, 64};
    setrlimit(RLIMIT_NOFILE, &few);
  });
  const Store early = daemon.connect();
  std::vector<Tensor> held = {early.create("first", {})};
  const std::array hogs = {hog(daemon, 100), hog(daemon, 100), hog(daemon, 100)};
  EXPECT_TRUE(eventually([&] {
    return static_cast<bool>(
        throws([&] { daemon.connect(); }, ErrorCode::kOutOfMemory, "ulimit -n"));
  }));
  for (int i = 0; i < 100; ++i) held.push_back(early.create(std::to_string(i), {kMiB / 8}));
}

TEST(Limits, ClientsThatStallHoldNobodyUp) {
  Daemon daemon;
  const Store store = daemon.connect();
  const std::string preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"s;
  std::vector<Fd> silent;
  for (const std::string& start :
       {""s, preface.substr(0, 9), preface, preface + "\0\x10\0\1\4\0\0\0\1half"s})
    send_packet(silent.emplace_back(dial(daemon, false)).get(), std::as_bytes(std::span(start)),
                {});

  // These ask for far more than the sockets can buffer, and never read it.
  store.publish("big", {}, {.metadata = {{"", std::string(2 * kMiB, 'x')}}});
  const Signal asked;
  Child greedy([&] {
    for (int i = 0; i < 8; ++i)
      std::thread([&] {
        while (true) store.bundle("big");
      }).detach();
    store.watch(
        "", [](const Event&) { return true; }, [&] { asked.post(); });
  });
  asked.await();
  greedy.stop();
  const Fd& deaf = silent.emplace_back(dial(daemon, true));
  for (int i = 0; i < 10'000; ++i) send_packet(deaf.get(), bytes_of(std::array<char, 32>{1}), {});

  const std::string name(200, 'n');
  for (int i = 0; i < 2000; ++i) store.remove(store.create(name, {}).name());
  EXPECT_TRUE(works(daemon));
  EXPECT_EQ(daemon.terminate(), 0);
}

}  // namespace
}  // namespace tensord::test
