// Locks when processes die, stop and fork.
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <random>
#include <thread>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using Crashes = StoreTest;
using Forks = StoreTest;

TEST_F(Crashes, AWaiterWakesAndLearnsThatTheTensorIsTorn) {
  const Tensor x = store.create("x", {4});
  Child writer = holder([&] { return x.write(); });
  Child locker([&] { require(throws([&] { x.add_(1); }, ErrorCode::kTorn, "\"x\" is torn")); });
  Child watcher([&] { require(throws([&] { x.wait(0); }, ErrorCode::kTorn, "\"x\" is torn")); });
  ASSERT_TRUE(eventually([&] { return locker.is_asleep() && watcher.is_asleep(); }));
  daemon.kill();  // Recovery needs no daemon.
  writer.kill();
  EXPECT_EQ(locker.wait(), 0);
  EXPECT_EQ(watcher.wait(), 0);
  EXPECT_TRUE(x.torn());
}

TEST_F(Crashes, ATornTensorIsRefusedUntilAllOfItIsOverwritten) {
  const Tensor x = store.create("x", {2, 2});
  const Tensor y = store.create("y", {2, 2});
  tear(x);
  EXPECT_TRUE(x.torn());
  EXPECT_FALSE(y.torn());
  EXPECT_ERROR(kTorn, "torn", x.read());
  EXPECT_ERROR(kTorn, "torn", x.write());
  EXPECT_ERROR(kTorn, "torn", x.clone());
  EXPECT_ERROR(kTorn, "torn", y.add_(x));
  EXPECT_ERROR(kTorn, "torn", x[0].fill_(1));
  EXPECT_ERROR(kTorn, "torn", x[0].expand({2, 2}).zero_());
  EXPECT_ERROR(kTorn, "torn", x.copy_(x.t()));
  EXPECT_ERROR(kInvalidArgument, "broadcast", x.copy_(y.view({4})));
  {
    const Guard guard = x.read({.allow_torn = true});
    EXPECT_THAT(x.tolist<int>(), ElementsAre(0, 0, 0, 0));
  }
  for (const auto& mend : std::vector<std::function<void()>>{
           [&] { x.t().copy_(y); }, [&] { x.fill_(1); }, [&] { x.zero_(); },
           [&] { x.clear_torn(); }, [&] { x.write({.repair = true}).release(); }}) {
    EXPECT_TRUE(x.torn());
    mend();
    EXPECT_FALSE(x.torn());
    tear(x);
  }
}

TEST_F(Crashes, ARepairThatThrowsOrDiesLeavesTheTensorTorn) {
  const Tensor x = store.create("x", {2});
  tear(x);
  EXPECT_ERROR(kInvalidArgument, "out of range", [&] {
    const Guard guard = x.write({.repair = true});
    x.zero_();  // A whole overwrite, which by itself would mend it.
    x[0].fill_(1);
    x[5];
  }());
  EXPECT_TRUE(x.torn());
  holder([&] {
    Guard guard = x.write({.repair = true});
    x.zero_();
    return guard;
  }).kill();
  EXPECT_TRUE(x.torn());
}

TEST_F(Crashes, OnlyADeathWhileWritingTears) {
  const Tensor a = store.create("a", {});
  const Tensor b = store.create("b", {});
  Child reader = holder([&] { return b.read(); });
  Child pending([&] { (void)lock({}, {a, b}); });
  ASSERT_TRUE(eventually(
      [&] { return bool(throws([&] { (void)b.read(kNoWait); }, ErrorCode::kTimeout, "")); }));
  pending.kill();
  reader.kill();
  lock({}, {a, b}, kNoWait).release();
  EXPECT_EQ(a.version(), 1);
}

TEST_F(Crashes, AStoppedHolderKeepsItsLock) {
  const Tensor x = store.create("x", {});
  const Signal held;
  const Signal go;
  Child writer([&] {
    const Guard guard = x.write();
    held.post();
    go.await();
    x.fill_(1);
  });
  held.await();
  writer.stop();
  EXPECT_ERROR(kTimeout, "pid " + std::to_string(writer.pid()), x.write(100ms));
  EXPECT_FALSE(x.torn());
  writer.resume();
  go.post();
  EXPECT_EQ(x.item<int>(), 1);
  EXPECT_EQ(writer.wait(), 0);
}

TEST_F(Crashes, ADeadOrStoppedWaiterBlocksNobody) {
  const Tensor x = store.create("x", {});
  for (const bool dies : {true, false}) {
    Guard guard = x.write();
    Child waiter([&] { x.add_(1); });
    ASSERT_TRUE(
        eventually([&] { return process_status(waiter.pid(), "voluntary_ctxt_switches") > 20; }));
    dies ? waiter.kill() : waiter.stop();
    guard.release();
    EXPECT_EQ(x.item<int>(), 0);
  }
}

TEST_F(Crashes, AStoppedWriterThatWaitedForAReaderHoldsNothing) {
  const Tensor a = store.create("a", {});
  const Tensor b = store.create("b", {});
  Child reader = holder([&] { return b.read(); });
  Child writer([&] { (void)lock({}, {a, b}); });
  // It is stopped in a sleep, not in one of its attempts, of which it makes none while b is held.
  ASSERT_TRUE(
      eventually([&] { return process_status(writer.pid(), "voluntary_ctxt_switches") > 20; }));
  writer.stop();
  a.add_(1);
  EXPECT_EQ(b.item<int>(), 0);
  EXPECT_EQ(store.locks().held.size(), 1);
  reader.kill();
  b.add_(1);
  writer.resume();
  EXPECT_EQ(writer.wait(), 0);
}

TEST_F(Crashes, RandomKillsNeverHideAHalfWrite) {
  const Tensor x = store.create("x", {64 << 10}, DType::kInt32);
  const std::span<const int> values = x.span<const int>();
  const auto is_whole = [&] {
    return std::equal(values.begin() + 1, values.end(), values.begin());
  };
  const auto work = [&] {
    while (true) {
      try {
        x.add_(1);
        const Guard guard = x.read();
        if (!is_whole()) _exit(1);
      } catch (const Error& error) {
        require(error.code() == ErrorCode::kTorn);
      }
    }
  };
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): the same kills on every run
  Child survivor(work);
  int tears = 0;
  for (int kills = 0; kills < 200 || tears < 5; ++kills) {
    Child victim(work);
    std::this_thread::sleep_for(std::chrono::microseconds(500 + random() % 3000));
    kill(victim.pid(), SIGKILL);
    ASSERT_EQ(victim.wait(), -SIGKILL);
    const Guard guard = x.write({.repair = true});
    if (x.torn()) {
      ++tears;
      x.zero_();
    }
    ASSERT_TRUE(is_whole());
  }
  kill(survivor.pid(), SIGKILL);
  EXPECT_EQ(survivor.wait(), -SIGKILL);
}

TEST_F(Forks, AChildDoesNotHoldOrReleaseItsParentsLock) {
  const Tensor x = store.create("x", {});
  Guard guard = x.write();
  EXPECT_EQ(Child([&] {
              require(throws([&] { (void)x.write(kNoWait); }, ErrorCode::kTimeout, "for writing"));
              guard.release();
              require(throws([&] { (void)x.read(kNoWait); }, ErrorCode::kTimeout, "for writing"));
            }).wait(),
            0);
  EXPECT_EQ(x.version(), 0);
  guard.release();
  EXPECT_EQ(x.version(), 1);
}

TEST_F(Forks, AChildDoesNotProlongItsDeadParentsLock) {
  const Tensor x = store.create("x", {});
  const Tensor orphan_pid = store.create("pid", {}, DType::kInt32);
  const Signal go;
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  Child parent = holder([&] {
    Guard guard = x.write();
    if (fork() == 0) {
      orphan_pid.fill_(getpid());
      go.await();
      x.fill_(7);
      _exit(0);
    }
    return guard;
  });
  orphan_pid.wait(0);
  parent.kill();
  EXPECT_TRUE(x.torn());
  go.post();
  waitpid(orphan_pid.item<int>(), nullptr, 0);
  EXPECT_EQ(x.item<int>(), 7);
}

TEST_F(Forks, WorkWhileOtherThreadsUseTheLibrary) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP()
      << "ASan's own allocator hangs in a child that is forked while another thread allocates";
#endif
  set_num_threads(2);
  const Tensor large = store.create("large", {kMiB});
  const Tensor own = store.create("own", {kMiB}).add_(1);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_EQ((store.open("large").mul_(2)[0] + 1).item<int>(), 1);
  });
  for (int i = 0; i < 100; ++i) {
    ASSERT_EQ(Child([&] {
                own.add_(1);
                require(store.put(std::to_string(i), i).item<int>() == i);
                require(store.open("own")[0].clone().item<int>() == i + 2);
              }).wait(),
              0);
  }
  EXPECT_EQ(store.list().size(), 102);
}

}  // namespace
}  // namespace tensord::test
