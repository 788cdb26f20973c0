// Sets of locks on a segment that the test makes itself, with no daemon.
#include "shm/lock/lock_set.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <random>
#include <thread>

#include "os/futex.h"
#include "shm/lock/census.h"
#include "shm/lock/guard_state.h"
#include "shm/lock/lock_wait.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace tensord::shm {
namespace {

using test::eventually;
using GuardPtr = std::shared_ptr<GuardState>;

constexpr std::uint32_t kLocks = 3000;

class LockSets : public testing::Test {
 protected:
  LockSets() {
    test::require(ftruncate(file.get(), static_cast<off_t>(file_bytes(header))) == 0 &&
                  pwrite(file.get(), &header, sizeof header, 0) == sizeof header);
    for (auto& locks : mappings) {
      const auto segment =
          std::make_shared<const Segment>(file.get(), SegmentKey{1}, MapMode::kReadWrite, liveness);
      for (std::uint32_t index = 0; index < kLocks; ++index)
        locks.push_back(Lockable::make(segment, {index}, std::to_string(index)));
    }
  }

  LockRequest request(std::uint32_t index, Mode mode, std::size_t mapping = 0) const {
    return {mappings.at(mapping)[index].get(), mode};
  }

  static GuardPtr take(std::vector<LockRequest> requests, Timeout timeout = kForever) {
    return open_guard(requests, timeout);
  }

  static void release(GuardPtr guard) { close_guard(std::move(guard), Ending::kComplete); }

  // For each lock below `end`: 'w' if another thread could write it, 'r' if only read it, or '-'.
  std::string access(std::uint32_t end) const {
    const auto probe = [this, end] {
      std::string result;
      for (std::uint32_t index = 0; index < end; ++index) {
        const auto can = [&](Mode mode) {
          const LockRequest one = request(index, mode, index % 2);
          return LockSet().try_take({&one, 1}, nullptr) == nullptr;
        };
        result += can(Mode::kWrite) ? 'w' : can(Mode::kRead) ? 'r' : '-';
      }
      return result;
    };
    return std::async(std::launch::async, probe).get();
  }

  std::vector<LockRequest> every_second(std::uint32_t first) const {
    std::vector<LockRequest> requests;
    for (std::uint32_t index = first; index < kLocks; index += 2)
      requests.push_back(request(index, Mode::kRead));
    return requests;
  }

  const Header header = make_header(1, kLocks, 1);
  const Fd file{memfd_create("segment", MFD_CLOEXEC)};
  const std::shared_ptr<Liveness> liveness =
      std::make_shared<Liveness>(Fd(memfd_create("liveness", MFD_CLOEXEC)));
  std::array<std::vector<std::shared_ptr<const Lockable>>, 2> mappings;
};

TEST_F(LockSets, HoldExactlyWhatWasAskedThroughAnyMixOfMappings) {
  constexpr std::uint32_t kUsed = 160;
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): the same sets on every run
  for (int round = 0; round < 60; ++round) {
    std::vector<LockRequest> requests;
    std::string expected(kUsed, 'w');
    for (auto count = 1 + random() % (round % 2 == 0 ? 6 : 200); count > 0; --count) {
      const auto index = static_cast<std::uint32_t>(random() % (round % 2 == 0 ? 6 : kUsed));
      const Mode mode = random() % 5 == 0 ? Mode::kWrite : Mode::kRead;
      requests.push_back(request(index, mode, random() % 2));
      if (expected[index] != '-') expected[index] = mode == Mode::kWrite ? '-' : 'r';
    }
    const GuardPtr guard = take(requests);
    ASSERT_EQ(access(kUsed), expected);

    std::string reported(kUsed, 'w');
    for (const Census::Run& run : take_census(file.get(), header, *liveness).runs)
      reported.replace(run.first, run.count, run.count, run.is_writer ? '-' : 'r');
    ASSERT_EQ(reported, expected);
    release(guard);
    ASSERT_EQ(access(kUsed), std::string(kUsed, 'w'));
  }
}

TEST_F(LockSets, ScatteredReadsTakeOneRecordAndLeaveTheGapsFree) {
  const GuardPtr outer = take(every_second(0));
  const std::span<ReaderRecord> records = mappings[0][0]->segment->readers();
  EXPECT_EQ(std::count_if(records.begin(), records.end(), [](auto& r) { return r.owner != 0; }), 1);
  const GuardPtr inner = take({request(1, Mode::kWrite), request(2, Mode::kRead)}, kNoWait);
  EXPECT_EQ(access(6), "r-rwrw");
  release(outer);
  EXPECT_EQ(access(6), "w-rwww");
  release(inner);
  EXPECT_TRUE(std::all_of(records.begin(), records.end(), [](auto& r) { return r.owner == 0; }));
}

TEST_F(LockSets, ADeadReadersScatteredLocksDoNotPassToItsRecordsNextOwner) {
  ASSERT_EQ(test::Child([&] {
              const GuardPtr held = take(every_second(1));
              _exit(0);
            }).wait(),
            0);
  const GuardPtr guard = take(every_second(0));
  EXPECT_EQ(access(4), "rwrw");
  release(guard);
}

TEST_F(LockSets, AWaiterGivesWayToAHolderThatNeedsItsOtherLocks) {
  for (const std::uint32_t cursor : {0U, 1U}) {
    const GuardPtr outer = take({request(cursor, Mode::kWrite)});
    const std::jthread reader([&] {
      release(take({request(0, Mode::kRead), request(1, Mode::kRead)}));
    });
    EXPECT_TRUE(eventually([&] { return outer->locks.is_awaited(); }));
    release(take({request(1 - cursor, Mode::kWrite)}));
    release(outer);
  }
}

TEST_F(LockSets, ALargeSetIsNotStarvedByHoldersOfItsParts) {
  std::vector<LockRequest> all;
  std::vector<std::jthread> writers;
  for (std::uint32_t index = 0; index < 6; ++index) {
    all.push_back(request(index, Mode::kRead));
    writers.emplace_back([this, index](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const GuardPtr guard = take({request(index, Mode::kWrite)});
        std::this_thread::sleep_for(std::chrono::milliseconds(1 + 3 * index));
        release(guard);
      }
    });
  }
  for (int turn = 0; turn < 5; ++turn) {
    ASSERT_TRUE(eventually([&] { return access(6) == "------"; }));
    release(take(all));
  }
}

// Behind a million numbers that have left, a waiter sleeps for over an hour unless it is called.
TEST_F(LockSets, TheSeatGoesToTheOldestPastThoseWhoLeftDiedOrFroze) {
  constexpr std::uint64_t kWaiters = 40;
  const StorageLock lock = mappings[0][0]->storage_lock();
  LockCell& cell = lock.cell();
  std::atomic<std::uint64_t>& dismissed = mappings[0][1]->storage_lock().cell().version;
  std::atomic<std::uint64_t>& joined = mappings[0][2]->storage_lock().cell().version;
  std::atomic<std::uint64_t>& seated = mappings[0][3]->storage_lock().cell().version;
  const GuardPtr guard = take({request(0, Mode::kWrite)});
  cell.arrivals = -40U;  // The numbers wrap around on the way.
  std::vector<test::Child> waiters;
  for (std::uint64_t i = 0; i < kWaiters; ++i) {
    if (i >= 30) cell.arrivals += 4'000'004;
    waiters.emplace_back([&] {
      WaitLine line(lock, Mode::kWrite, liveness->self());
      for (++joined; dismissed <= i; line.sleep(std::chrono::hours(1))) {
        if (line.advance() && !WaitLine::is_open(cell)) seated = i;
      }
    });
    ASSERT_TRUE(eventually([&] { return joined > i; }));
  }
  const auto is_missing = [](std::uint64_t i) { return i % 7 == 0 || i == 20; };
  for (std::uint64_t i = 0; i < kWaiters; ++i) {
    if (!is_missing(i)) continue;
    if (i % 2 == 0) {
      waiters[i].kill();
    } else {
      waiters[i].stop();
    }
  }
  for (std::uint64_t i = 0; i < kWaiters; ++i) {
    if (is_missing(i)) continue;
    ASSERT_TRUE(eventually([&] { return seated == i && !WaitLine::is_open(cell); })) << i;
    dismissed = i + 1;
    ASSERT_EQ(waiters[i].wait(), 0);
  }
  EXPECT_EQ(cell.seat, 0);
  release(guard);
}

// Or the caller would take it for the one that it called, who would sleep on.
TEST_F(LockSets, ANappingWaiterAnswersOnlyToItsOwnNumber) {
  constexpr std::uint32_t kNumber = 17;  // It must differ from 1, which is in the block before.
  const StorageLock lock = mappings[0][0]->storage_lock();
  const GuardPtr guard = take({request(0, Mode::kWrite)});
  const test::Child napper([&] {
    while (true) {
      lock.cell().arrivals = 4 * kNumber;
      for (WaitLine line(lock, Mode::kWrite, liveness->self());
           line.advance() && WaitLine::is_open(lock.cell());)
        line.sleep(std::chrono::microseconds(100));
    }
  });
  for (int answers = 0; answers < 20; ++answers) {
    long wrong_answers = 0;
    ASSERT_TRUE(eventually([&] {
      wrong_answers += futex_wake_groups(~(1U << kNumber), lock.cell().seat);
      return futex_wake_groups(1U << kNumber, lock.cell().seat) > 0;
    }));
    ASSERT_EQ(wrong_answers, 0);
  }
  release(guard);
}

TEST_F(LockSets, OnlyAfterAHogDoesTheNextWriterAskForNoWake) {
  const StorageLock lock = mappings[0][0]->storage_lock();
  const SessionId waiter = 1;
  const auto take_turn = [&](SessionId writer) {
    lock.unlock_write();
    test::require(lock.try_write(writer));
    lock.begin_writing();
  };
  const auto next_asks_for_wake = [&](const std::vector<SessionId>& writers) {
    while (true) {  // Again if we were so slow that the seat changed by itself.
      take_turn(writers[0]);
      std::optional<WaitLine> first(std::in_place, lock, Mode::kWrite, waiter);
      WaitLine next(lock, Mode::kWrite, waiter);
      first->advance();
      for (const SessionId writer : writers) {
        take_turn(writer);
        first->sleep({});
      }
      test::require(
          eventually([&] { return first->advance() && !WaitLine::is_open(lock.cell()); }));
      first->sleep({});
      if (next.advance()) continue;
      first.reset();
      take_turn(writers[0]);
      next.advance();
      next.sleep({});
      if (WaitLine::is_open(lock.cell())) return (lock.cell().signal & 1) != 0;
    }
  };
  EXPECT_FALSE(next_asks_for_wake({2, 2, 2}));
  EXPECT_TRUE(next_asks_for_wake({2}));
  EXPECT_TRUE(next_asks_for_wake({2, 3, 2}));
  EXPECT_TRUE(next_asks_for_wake({waiter, waiter, waiter}));
}

TEST_F(LockSets, OneProbeFreesAllThatADeadReaderHeld) {
  const auto hold_apart = [&] {
    const GuardPtr held = take({request(0, Mode::kRead), request(2, Mode::kRead)});
    _exit(0);
  };
  ASSERT_EQ(test::Child(hold_apart).wait(), 0);
  const GuardPtr living = take({request(1, Mode::kWrite)});
  const std::vector<LockRequest> all = {request(0, Mode::kWrite), request(1, Mode::kWrite),
                                        request(2, Mode::kWrite)};
  const auto wait_once = [&] {
    LockSet locks;
    return LockWait(all, kForever).poll(locks);
  };
  EXPECT_FALSE(std::async(std::launch::async, wait_once).get());
  EXPECT_EQ(access(3), "w-w");
  release(living);
}

TEST_F(LockSets, AMendCountsAtTheOutermostReleaseAndTheLastWordWins) {
  const StorageLock lock = mappings[0][0]->storage_lock();
  const LockRequest repair{mappings[0][0].get(), Mode::kWrite, true};
  const auto is_torn_after = [&](Ending inner, Ending outer) {
    close_guard(take({repair}), Ending::kInterrupted);
    GuardPtr guard = take({repair});
    close_guard(take({repair}), inner);
    EXPECT_TRUE(lock.is_torn());
    close_guard(std::move(guard), outer);
    return lock.is_torn();
  };
  for (const Ending inner : {Ending::kComplete, Ending::kAbandoned, Ending::kInterrupted}) {
    EXPECT_FALSE(is_torn_after(inner, Ending::kComplete));
    EXPECT_TRUE(is_torn_after(inner, Ending::kAbandoned));
    EXPECT_TRUE(is_torn_after(inner, Ending::kInterrupted));
  }
}

}  // namespace
}  // namespace tensord::shm
