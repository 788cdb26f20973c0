// Locks among the living.
#include <atomic>
#include <future>
#include <thread>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using Locks = StoreTest;

// Whether another thread could take the lock now.
bool can(const std::function<Guard()>& take) {
  const auto attempt = [&] {
    try {
      take().release();
      return true;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kTimeout) throw;
      return false;
    }
  };
  return std::async(std::launch::async, attempt).get();
}
bool can_read(const Tensor& tensor) {
  return can([&] { return tensor.read(kNoWait); });
}
bool can_write(const Tensor& tensor) {
  return can([&] { return tensor.write(kNoWait); });
}

TEST_F(Locks, TwoProcessesLoseNoIncrement) {
  const Tensor counter = store.create("counter", {}, DType::kInt64);
  const Signal go;
  const auto increment = [&] {
    const Tensor mine = daemon.connect().open("counter");
    go.await();
    for (int i = 0; i < 100'000; ++i) {
      const Guard guard = mine.write();
      auto* const value = mine.data<volatile std::int64_t>();
      const std::int64_t before = *value;
      if (i % 1000 == 0) sched_yield();
      *value = before + 1;
    }
  };
  Child a(increment);
  Child b(increment);
  go.post();
  go.post();
  EXPECT_EQ(a.wait(), 0);
  EXPECT_EQ(b.wait(), 0);
  EXPECT_EQ(counter.item<std::int64_t>(), 200'000);
  EXPECT_EQ(counter.version(), 200'000);
}

TEST_F(Locks, ReadersNeverSeeHalfAWriteAndNobodyStarves) {
  const Tensor pair = store.create("pair", {2}, DType::kInt64);
  auto* const values = pair.data<volatile std::int64_t>();
  // Each thread keeps the pressure on until every other has had its turns.
  std::atomic<int> unfinished = 8;
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int t = 0; t < 8; ++t) {
    threads.emplace_back([&, t] {
      for (int turn = 1; unfinished > 0; ++turn) {
        const Guard guard = t < 3 ? pair.write() : pair.read();
        const std::int64_t first = values[0];
        if (t < 3) values[0] = first + 1;
        if (turn % 16 == 0) sched_yield();
        EXPECT_EQ(values[1], first);
        if (t < 3) values[1] = first + 1;
        if (turn == 2000) --unfinished;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(values[0], pair.version());
}

TEST_F(Locks, AnImpatientWaiterGoesBeforeANewcomer) {
  const Tensor log = store.create("log", {2}, DType::kInt32);
  const auto append = [&](int who) {
    const Guard guard = log.write();
    log.span<int>()[log.version() - 1] = who;
  };
  Guard guard = log.write();
  Child first([&] { append(1); });
  // Asleep again and again: it has marked its seat urgent.
  ASSERT_TRUE(
      eventually([&] { return process_status(first.pid(), "voluntary_ctxt_switches") > 20; }));
  guard.release();
  append(2);
  EXPECT_EQ(first.wait(), 0);
  EXPECT_THAT(log.tolist<int>(), ElementsAre(1, 2));
}

TEST_F(Locks, ReadersShareAndWritersExclude) {
  const Tensor x = store.create("x", {4});
  Guard guard = x[0].read();
  EXPECT_TRUE(can_read(x));
  EXPECT_FALSE(can_write(x[1]));
  EXPECT_TRUE(can_read(x));  // The writer that gave up left no trace.
  guard.release();
  EXPECT_EQ(x.version(), 0);
  guard = x.write();
  EXPECT_FALSE(can_read(x));
  EXPECT_FALSE(can_write(x));
  EXPECT_TRUE(can_write(store.create("neighbour", {4})));
}

TEST_F(Locks, ATimeoutSaysWhoHoldsTheLock) {
  const Tensor x = store.create("x", {});
  {
    const Child writer = holder([&] { return x.write(); });
    EXPECT_ERROR(kTimeout, "\"x\": it is held for writing by pid " + std::to_string(writer.pid()),
                 x.read(5ms));
  }
  x.clear_torn();
  const Child reader = holder([&] { return x.read(); });
  EXPECT_ERROR(kTimeout, "for reading by pid " + std::to_string(reader.pid()), x.write(5ms));
}

TEST_F(Locks, AThreadReentersThroughAnyHandleButCannotUpgrade) {
  const Tensor x = store.create("x", {2});
  const Tensor alias = daemon.connect().open("x", {.readonly = true});
  {
    Guard outer = x.write();
    const Guard inner = x[0].write();
    x.add_(1).add_(alias);
    outer.release();
    EXPECT_FALSE(can_read(x));
  }
  EXPECT_EQ(x.version(), 1);
  const Guard guard = alias.read();
  EXPECT_ERROR(kInvalidArgument, "cannot upgrade", x.add_(1));
  EXPECT_FALSE(can_write(x));
}

TEST_F(Locks, AReentrantReadPassesAWaitingWriterAndANewReaderDoesNot) {
  const Tensor x = store.create("x", {});
  Guard guard = x.read();
  Child writer([&] { x.add_(1); });
  ASSERT_TRUE(eventually([&] { return !can_read(x); }));
  EXPECT_EQ(x.item<int>(), 0);
  guard.release();
  EXPECT_EQ(writer.wait(), 0);
  EXPECT_EQ(x.item<int>(), 1);
}

TEST_F(Locks, SeveralAreTakenWithoutDeadlock) {
  const Tensor a = store.create("a", {}, DType::kInt64);
  const Tensor b = store.create("b", {kMiB}, DType::kInt64)[0];
  const auto transfer = [](const Tensor& from, const Tensor& to) {
    for (int i = 0; i < 5000; ++i) {
      const Guard guard = lock({from}, {to, from});
      from.sub_(1);
      to.add_(1);
    }
  };
  Child one([&] { transfer(a, b); });
  Child other([&] { transfer(b, a); });
  for (int i = 0; i < 5000; ++i) ASSERT_EQ((a + b).item<int>(), 0);
  EXPECT_EQ(one.wait(), 0);
  EXPECT_EQ(other.wait(), 0);
  EXPECT_EQ(a.version(), 10'000);
}

TEST_F(Locks, SeveralAreTakenAllOrNone) {
  const Tensor a = store.create("a", {});
  const Tensor b = store.create("b", {});
  const Child reader = holder([&] { return b.read(); });
  EXPECT_ERROR(kTimeout, "\"b\"", lock({}, {a, b}, 5ms));
  EXPECT_EQ(a.version(), 0);
  EXPECT_TRUE(can_write(a));
}

TEST_F(Locks, InvertedNestingEndsInATimeoutThatNamesBoth) {
  const Tensor earlier = store.create("earlier", {});
  const Tensor later = store.create("later", {});
  set_nested_lock_timeout(20ms);
  const Child other = holder([&] { return earlier.write(); });
  const Guard guard = later.write();
  EXPECT_ERROR(kTimeout, "on \"earlier\" while holding the lock on \"later\"", later.add_(earlier));
  EXPECT_ERROR(kTimeout, "tensord.lock", earlier.read());
  set_nested_lock_timeout(10s);
}

TEST_F(Locks, AGuardOutlivesItsHandleAndItsThread) {
  const Tensor x = store.create("x", {kMiB});
  Guard guard;
  std::thread([&] { guard = daemon.connect().open("x").write(); }).join();
  EXPECT_FALSE(can_read(x));
  guard.release();
  EXPECT_EQ(x.version(), 1);
  EXPECT_TRUE(can_write(x));
}

TEST_F(Locks, AnExceptionIsAnOrdinaryRelease) {
  const Tensor x = store.create("x", {2});
  EXPECT_ERROR(kInvalidArgument, "out of range", [&] {
    const Guard guard = x.write();
    x[5];
  }());
  EXPECT_FALSE(x.torn());
  EXPECT_EQ(x.version(), 1);
}

struct Always : Interrupter {
  bool should_stop() noexcept override { return true; }
};

TEST_F(Locks, ADestructorThatAnInterruptionRunsCanWriteAndReceive) {
  struct SaveOnExit {
    ~SaveOnExit() {
      const Message message = jobs.receive();
      const Guard guard = state.write();
    }
    const Tensor& state;
    const Channel& jobs;
  };
  const Tensor x = store.create("x", {2});
  const Channel jobs = store.channel("jobs", {1}, DType::kFloat32);
  jobs.send().commit();
  const Always interrupter;
  EXPECT_ERROR(kTimeout, "still at version 0", [&] {
    const SaveOnExit saver{x, jobs};
    x.wait(0);
  }());
  EXPECT_FALSE(x.torn());
  EXPECT_EQ(x.version(), 1);
  EXPECT_EQ(jobs.status().pending, 0);
}

TEST_F(Locks, AnInterruptionTearsAWriteAndGivesAMessageBack) {
  const Tensor x = store.create("x", {2});
  const Tensor y = store.create("y", {2});
  const Channel jobs = store.channel("jobs", {1}, DType::kFloat32);
  jobs.send().commit();
  const Always interrupter;
  EXPECT_ERROR(kTimeout, "still at version 0", [&] {
    const Message message = jobs.receive();
    const Guard guard = lock({y}, {x});
    y.wait(0);
  }());
  EXPECT_TRUE(x.torn());
  EXPECT_FALSE(y.torn());
  EXPECT_TRUE(jobs.receive().redelivered());
  EXPECT_EQ(jobs.status().pending, 0);
  { const Guard finished = y.write(); }
  EXPECT_FALSE(y.torn());
}

TEST_F(Locks, AHandleUnderAGuardWorksOnAnyThreadWhileTheGuardLasts) {
  const Tensor x = store.create("x", {2, 512}, DType::kInt64);
  Guard guard = x.write();
  const Tensor held = x.under(guard);
  {
    const auto add = [&] {
      for (int i = 0; i < 2000; ++i) held[0].add_(1), held[1].copy_(held[0]);
    };
    const std::jthread one(add);
    const std::jthread other(add);
  }
  EXPECT_THAT(x.tolist<int>(), testing::Each(4000));
  EXPECT_TRUE(can_write(held));
  EXPECT_FALSE(can_read(x));
  guard.release();
  EXPECT_EQ(x.version(), 1);
  guard = x.write();
  EXPECT_FALSE(can_read(held));
}

TEST_F(Locks, TasksOfOneThreadExcludeEachOther) {
  const Tensor x = store.create("x", {});
  const auto run_in = [](LockContext& task, const auto& body) {
    const LockContextScope scope(task);
    return body();
  };
  LockContext first;
  LockContext earlier_child = first;
  Guard guard = run_in(first, [&] { return x.write(); });
  LockContext child = first;
  run_in(child, [&] { return x.add_(1); });
  EXPECT_ERROR(kInvalidArgument, "another task", run_in(earlier_child, [&] { return x.add_(1); }));

  PendingLock pending({}, {x});
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(run_in(earlier_child, [&] { return pending.poll(); }));
  guard.release();
  const std::optional<Guard> next = run_in(earlier_child, [&] { return pending.poll(); });
  ASSERT_TRUE(next);
  EXPECT_ERROR(kTimeout, "for writing", run_in(child, [&] { return x.read(kNoWait); }));
}

TEST_F(Locks, ATensorIsStaleOnceItsNameHasMovedOn) {
  for (const std::int64_t size : {std::int64_t{1}, kMiB}) {
    const Tensor neighbour = store.create("neighbour" + std::to_string(size), {size});
    const Tensor first = store.create("x", {size});
    EXPECT_FALSE(first.stale());
    const Tensor second = store.put("x", first, {.overwrite = true});
    EXPECT_TRUE(first[0].stale());
    EXPECT_FALSE(second.stale());
    store.remove("x");
    EXPECT_TRUE(second.stale());
    EXPECT_FALSE(neighbour.stale());
  }
  store.stage("b", {{"w", {1}}}).commit();
  const Tensor member = store.open("b:w");
  EXPECT_FALSE(member.stale() || member.clone().stale());
  store.stage("b", {{"w", {1}}}).commit();
  EXPECT_TRUE(member.stale());
}

TEST_F(Locks, AReplacedTensorCanOnlyBeRead) {
  const Tensor old = store.create("x", {});
  for (int i = 0; i < 3; ++i) old.write().release();  // From here on, by the shortcut.
  const Tensor current = store.put("x", 5, {.overwrite = true});
  EXPECT_ERROR(kConflict, "has been replaced", old.write());
  EXPECT_ERROR(kConflict, "has been replaced", old.add_(1));
  EXPECT_ERROR(kConflict, "has been replaced", old.wait(0));
  EXPECT_EQ(std::pair(old.item<int>(), old.version()), std::pair(0, std::uint64_t{3}));
  store.remove("x");
  EXPECT_EQ(current.add_(1).item<int>(), 6);
}

TEST_F(Locks, WaitReturnsTheNewVersion) {
  const Tensor x = store.create("x", {});
  EXPECT_ERROR(kTimeout, "still at version 0", x.wait(0, 5ms));
  Child waiter([&] { require(x.wait(0) == 1 && x.item<int>() == 3); });
  ASSERT_TRUE(eventually([&] { return waiter.is_asleep(); }));
  x.fill_(3);
  EXPECT_EQ(waiter.wait(), 0);
  EXPECT_EQ(x.wait(0, kNoWait), 1);
}

TEST_F(Locks, AnInterrupterEndsEveryKindOfWait) {
  struct OnThirdCall : Interrupter {
    bool should_stop() noexcept override { return ++calls >= 3; }
    int calls = 0;
  };
  const Tensor x = store.create("x", {});
  const Tensor free = store.create("free", {});
  const Child reader = holder([&] { return x.read(); });
  for (const auto& wait :
       std::vector<std::function<void()>>{[&] { x.add_(1); }, [&] { x.wait(0); },
                                          [&] { store.open("y", {.timeout = kForever}); }}) {
    OnThirdCall interrupter;
    free.add_(1);
    EXPECT_EQ(interrupter.calls, 0);
    EXPECT_ERROR(kTimeout, "", wait());
  }
  EXPECT_TRUE(can_read(x));
}

TEST_F(Locks, AFullReaderTableIsAnErrorAndTheDeadMakeRoom) {
  const Tensor x = store.create("x", {});
  Child crowd = holder([&] {
    auto* const guards = new std::vector<Guard>(1024);  // Held until the kill.
    for (Guard& guard : *guards) std::thread([&] { guard = x.read(); }).join();
    return Guard();
  });
  EXPECT_ERROR(kOutOfMemory, "all 1024 read locks", x.read());
  EXPECT_ERROR(kTimeout, "and 1021 more", x.write(kNoWait));
  crowd.kill();
  EXPECT_TRUE(can_read(x));
  EXPECT_TRUE(can_write(x));
}

}  // namespace
}  // namespace tensord::test
