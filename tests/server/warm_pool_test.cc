#include "server/memory/warm_pool.h"

#include <gmock/gmock.h>

#include <vector>

namespace tensord::server {
namespace {

class WarmPoolTest : public testing::Test {
 protected:
  // Lets that much time pass, and returns the ids of the files that have expired.
  std::vector<shm::SegmentId> pass(Clock::duration time) {
    now += time;
    std::vector<shm::SegmentId> ids;
    while (const auto file = pool.take_expired(now)) ids.push_back(file->id);
    return ids;
  }

  static shm::SegmentId id_of(std::optional<WarmPool::File> file) { return file ? file->id : 0; }

  WarmPool pool;
  Clock::time_point now = Clock::now();
};

using testing::ElementsAre;

TEST_F(WarmPoolTest, ANameKeepsOneFileOfItsSizeUntilItHasBeenIdleForLong) {
  pool.allow_spare("a", 800, now);
  for (const WarmPool::File file : {WarmPool::File{1, 2000}, {2, 800}, {3, 800}})
    pool.add(file, now);
  EXPECT_THAT(pass(WarmPool::kBriefTime), ElementsAre(1, 3));
  EXPECT_THAT(pass(WarmPool::kSpareTime / 2), ElementsAre());
  pool.allow_spare("a", 810, now);
  EXPECT_EQ(pool.next_expiry(), now + WarmPool::kSpareTime);
  EXPECT_THAT(pass(WarmPool::kSpareTime - WarmPool::kBriefTime), ElementsAre());
  EXPECT_EQ(pool.bytes(), 800);
  EXPECT_THAT(pass(WarmPool::kBriefTime), ElementsAre(2));
  EXPECT_EQ(pool.next_expiry(), Clock::time_point::max());
}

TEST_F(WarmPoolTest, ASpareThatItsNameCannotUseGoesToAnotherOrExpires) {
  pool.allow_spare("a", 800, now);
  pool.add({1, 800}, now);
  pass(WarmPool::kBriefTime);
  pool.allow_spare("b", 800, now);
  EXPECT_TRUE(pool.disallow_spare("a"));
  EXPECT_THAT(pass({}), ElementsAre());
  pool.allow_spare("b", 2000, now);
  EXPECT_THAT(pass({}), ElementsAre(1));
  EXPECT_FALSE(pool.has_spares());
}

TEST_F(WarmPoolTest, AnAllocationGetsTheNearestInSizeAndSparesTheSpares) {
  pool.allow_spare("a", 800, now);
  pool.add({1, 800}, now);
  pass(WarmPool::kBriefTime);
  for (const WarmPool::File file : {WarmPool::File{2, 880}, {3, 800}, {4, 690}})
    pool.add(file, now);
  for (const shm::SegmentId id : {3, 1, 2, 0}) EXPECT_EQ(id_of(pool.take_fitting(810)), id);
  EXPECT_EQ(pool.bytes(), 690);
}

TEST_F(WarmPoolTest, TheBusiestNamesSpareIsTheLastToGo) {
  pool.allow_spare("b", 800, now);
  pool.add({1, 800}, now);
  pass(WarmPool::kBriefTime);
  pool.allow_spare("a", 2000, now);
  pool.add({2, 2000}, now);
  pass(WarmPool::kBriefTime);
  pool.add({3, 800}, now);
  for (const shm::SegmentId id : {3, 1, 2, 0}) EXPECT_EQ(id_of(pool.take_least_wanted()), id);
}

}  // namespace
}  // namespace tensord::server
