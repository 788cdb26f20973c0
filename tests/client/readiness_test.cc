// The descriptor that event loops wait on.
#include <poll.h>

#include <thread>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

class Readiness : public StoreTest {
 protected:
  static bool is_readable(int descriptor, std::chrono::milliseconds wait = 0ms) {
    pollfd wanted{descriptor, POLLIN, 0};
    return poll(&wanted, 1, static_cast<int>(wait.count())) == 1;
  }

  static bool becomes_readable(int descriptor) { return is_readable(descriptor, 60s); }

  static std::ptrdiff_t entries_of(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }

  Channel channel = store.channel("c", {1}, DType::kInt32);
};

TEST_F(Readiness, ItIsReadableUntilTheLastMessageIsTakenAndAgainAtTheEnd) {
  channel.send().commit();
  const int descriptor = channel.fileno();
  EXPECT_TRUE(is_readable(descriptor));
  channel.send().commit();
  channel.receive().release();
  EXPECT_TRUE(is_readable(descriptor));
  Message last = channel.receive();
  EXPECT_FALSE(is_readable(descriptor));
  last.requeue();
  EXPECT_TRUE(becomes_readable(descriptor));
  channel.receive().release();
  EXPECT_FALSE(is_readable(descriptor, 5ms));
  channel.close_send();
  EXPECT_TRUE(becomes_readable(descriptor));
  EXPECT_ERROR(kClosed, "closed", channel.try_receive());
  EXPECT_TRUE(is_readable(descriptor));
}

TEST_F(Readiness, ItFollowsWhatOtherReceiversTakeAndLeaveBehind) {
  channel.send().commit();
  Child other = keeper([&] { return channel.receive(); });
  const int descriptor = channel.fileno();
  EXPECT_FALSE(is_readable(descriptor));
  other.kill();
  EXPECT_TRUE(becomes_readable(descriptor));
  store.channel("c").receive().release();
  EXPECT_TRUE(eventually([&] { return !is_readable(descriptor); }));
}

TEST_F(Readiness, ALoopThatWaitsOnlyOnItMissesNothing) {
  constexpr int kCount = 3000;
  const Channel frames =
      store.channel("frames", {1}, DType::kInt32, {.slots = 2, .broadcast = true});
  const Subscription mine = frames.subscribe();
  const std::jthread sender([&] {
    for (int i = 0; i < kCount; ++i) frames.send().commit();
  });
  for (int got = 0; got < kCount; got += mine.try_receive() ? 1 : 0)
    ASSERT_TRUE(becomes_readable(mine.fileno()));
  EXPECT_FALSE(is_readable(mine.fileno()));
}

TEST_F(Readiness, ItsThreadAndDescriptorEndWithTheHandle) {
  std::thread([] {}).join();  // A sanitizer starts one of its own with the first.
  const auto before = std::pair(entries_of("/proc/self/task"), entries_of("/proc/self/fd"));
  for (int i = 0; i < 20; ++i) store.channel("c").fileno();
  EXPECT_TRUE(eventually([&] {
    return entries_of("/proc/self/task") <= before.first &&
           entries_of("/proc/self/fd") <= before.second;
  }));
}

}  // namespace
}  // namespace tensord::test
