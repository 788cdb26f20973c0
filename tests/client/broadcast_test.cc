// Broadcast channels: who gets what, and subscribers that lag, stop or die.
#include <thread>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

class Broadcasts : public StoreTest {
 protected:
  static constexpr std::int64_t kLarge = 50'000;  // Its views show the slot.

  Channel frames(std::int64_t slots, Overflow overflow = Overflow::kBlock,
                 std::int64_t size = 2) const {
    return store.channel("c", {size}, DType::kInt32, {slots, overflow, true});
  }

  static void send(const Channel& channel, int value, Timeout timeout = kNoWait) {
    Slot slot = channel.send(timeout);
    std::ranges::fill(slot.span<int>(), value);
    slot.commit();
  }

  // Each waiting message's value, and how many it says were missed.
  static std::vector<std::pair<int, int>> drain(const Subscription& mine) {
    std::vector<std::pair<int, int>> got;
    while (const std::optional<Message> message = mine.try_receive())
      got.emplace_back(message->span<const int>()[0], message->missed());
    return got;
  }
};

using testing::Pair;

TEST_F(Broadcasts, EachSubscriberGetsWhatIsSentFromItsStartOn) {
  const Channel channel = frames(2);
  for (int i = 0; i < 5; ++i) send(channel, i);  // To nobody.
  const Subscription early = channel.subscribe();
  send(channel, 5);
  const Subscription late = store.channel("c").subscribe();
  send(channel, 6);
  const ChannelStatus status = channel.status();
  EXPECT_EQ(std::tuple(status.pending, status.subscribers, status.sent), std::tuple(2, 2, 7));
  EXPECT_THAT(drain(late), ElementsAre(Pair(6, 0)));
  EXPECT_ERROR(kTimeout, "the slowest subscriber is pid " + std::to_string(getpid()),
               channel.send(1ms));
  EXPECT_THAT(drain(early), ElementsAre(Pair(5, 0), Pair(6, 0)));
  send(channel, 7);
  channel.close_send();
  EXPECT_EQ(early.next().value().sequence(), 7);
  EXPECT_FALSE(early.next());
  EXPECT_EQ(late.receive().sequence(), 7);
  EXPECT_ERROR(kClosed, "has no message left", late.receive());
}

TEST_F(Broadcasts, SubscribersReadOneCopyAndCannotWriteToIt) {
  const Channel channel = frames(2);
  const Subscription first = channel.subscribe();
  const Subscription second = channel.subscribe();
  send(channel, 1);
  const Message one = first.receive();
  const Message other = second.receive();
  EXPECT_EQ(one.span<const int>().data(), other.span<const int>().data());
  EXPECT_ERROR(kPermissionDenied, "other subscribers", one.span<int>());
  EXPECT_ERROR(kPermissionDenied, "other subscribers", one.tensor().fill_(2));
}

TEST_F(Broadcasts, TheWrongWayToReceiveIsRefused) {
  EXPECT_ERROR(kInvalidArgument, "call subscribe()", frames(2).receive());
  EXPECT_ERROR(kInvalidArgument, "to one receiver",
               store.channel("p", {1}, DType::kInt8).subscribe());
  EXPECT_ERROR(kAlreadyExists, "a broadcast channel",
               store.channel("c", {2}, DType::kInt32, {.broadcast = false}));
  EXPECT_ERROR(kAlreadyExists, "not a broadcast channel",
               store.channel("p", {1}, DType::kInt8, {.broadcast = true}));
  EXPECT_TRUE(store.channel("c", {2}, DType::kInt32).broadcast());
}

TEST_F(Broadcasts, ADeadSubscriberBlocksNobody) {
  const Channel channel = frames(1);
  const Signal is_subscribed;
  const Signal has_message;
  Child child([&] {
    const Subscription mine = channel.subscribe();
    is_subscribed.post();
    const Message held = mine.receive();
    has_message.post();
    sleep_forever();
  });
  is_subscribed.await();
  send(channel, 1);
  has_message.await();
  child.stop();
  EXPECT_ERROR(kTimeout, "subscriber is pid " + std::to_string(child.pid()), channel.send(5ms));
  child.kill();
  send(channel, 2);
  const Subscription heir = channel.subscribe();  // In the same seat.
  send(channel, 3);
  EXPECT_THAT(drain(heir), ElementsAre(Pair(3, 0)));
}

TEST_F(Broadcasts, WithDroppingALaggardMissesMessagesAndTheOthersDoNot) {
  const Channel channel = frames(4, Overflow::kDropOldest, kLarge);
  const Subscription quick = channel.subscribe();
  const Subscription slow = channel.subscribe();
  send(channel, 0);
  const Message held = slow.receive();
  for (int i = 1; i <= 10; ++i) {
    EXPECT_THAT(drain(quick), ElementsAre(Pair(i - 1, 0)));
    send(channel, i);
  }
  EXPECT_EQ(held.span<const int>().back(), 0);
  slow.receive().requeue();  // It still reports the loss when it comes again.
  EXPECT_THAT(drain(slow), ElementsAre(Pair(8, 7), Pair(9, 0), Pair(10, 0)));
  EXPECT_EQ(channel.status().dropped, 7);
}

TEST_F(Broadcasts, AStoppedSubscribersViewHoldsUpNoSenderThatDrops) {
  const Channel channel = frames(2, Overflow::kDropOldest, kLarge);
  Child child = keeper([&] {
    const Subscription mine = channel.subscribe();
    send(channel, 1);
    return std::pair(mine, mine.receive().tensor());
  });
  child.stop();
  for (int i = 0; i < 10; ++i) send(channel, i);
  EXPECT_EQ(channel.status().dropped, 9);
}

TEST_F(Broadcasts, ARequeuedMessageComesAgainToThatSubscriberAlone) {
  const Channel channel = frames(2);
  const Subscription first = channel.subscribe();
  const Subscription second = channel.subscribe();
  send(channel, 1);
  EXPECT_EQ(second.receive().deliveries(), 1);
  first.receive().requeue();
  EXPECT_FALSE(second.try_receive());
  EXPECT_EQ(first.receive().deliveries(), 2);
}

TEST_F(Broadcasts, ClosingASubscriptionEndsItsWaitsButKeepsItsMessages) {
  const Channel channel = frames(2);
  const Subscription mine = channel.subscribe();
  send(channel, 1);
  const Message held = mine.receive();
  std::jthread waiter([&] { EXPECT_ERROR(kClosed, "the subscription", mine.receive()); });
  mine.close();
  waiter.join();
  for (int i = 2; i < 9; ++i) send(channel, i);
  EXPECT_EQ(held.span<const int>()[1], 1);
  EXPECT_EQ(channel.status().subscribers, 0);
}

TEST_F(Broadcasts, AForkedChildNeitherUsesNorEndsASubscription) {
  const Channel channel = frames(2);
  std::optional<Subscription> mine = channel.subscribe();
  Child child([&] {
    require(throws([&] { (void)mine->try_receive(); }, ErrorCode::kInvalidArgument, "forked"));
    mine.reset();
  });
  EXPECT_EQ(child.wait(), 0);
  send(channel, 1);
  EXPECT_THAT(drain(*mine), ElementsAre(Pair(1, 0)));
}

TEST_F(Broadcasts, ThereAre64SeatsAndTheDeadGiveTheirsUp) {
  const Channel channel = frames(1);
  Child child = keeper([&] { return channel.subscribe(); });
  std::vector<Subscription> all;
  while (all.size() < 63) all.push_back(channel.subscribe());
  EXPECT_ERROR(kOutOfMemory, "64 subscribers", channel.subscribe());
  child.kill();
  all.push_back(channel.subscribe());
  send(channel, 1);
  for (const Subscription& each : all) EXPECT_THAT(drain(each), ElementsAre(Pair(1, 0)));
}

TEST_F(Broadcasts, ItOutlivesTheDaemon) {
  const Subscription mine = frames(2).subscribe();
  daemon.process().kill();
  daemon.start();
  send(store.channel("c"), 1);
  EXPECT_THAT(drain(mine), ElementsAre(Pair(1, 0)));
}

TEST_F(Broadcasts, AmongThreadsEveryMessageIsReceivedOnceOrCountedMissed) {
  constexpr int kEach = 5000;
  for (const Overflow overflow : {Overflow::kBlock, Overflow::kDropOldest}) {
    const Channel channel = store.channel(kUnnamed, {2}, DType::kInt32, {4, overflow, true});
    const std::array subscriptions = {channel.subscribe(), channel.subscribe()};
    std::array<std::atomic<std::uint64_t>, 2> received{};
    std::array<std::atomic<std::uint64_t>, 2> missed{};
    {
      std::vector<std::jthread> readers;
      readers.reserve(3);
      for (const int which : {0, 0, 1}) {
        readers.emplace_back([&, which] {
          while (const std::optional<Message> message = subscriptions.at(which).next()) {
            const std::span values = message->span<const int>();
            EXPECT_EQ(values[0], values[1]);
            ++received.at(which);
            missed.at(which) += message->missed();
          }
        });
      }
      const auto send_all = [&] {
        for (int i = 0; i < kEach; ++i) send(channel, i, kForever);
      };
      std::jthread other(send_all);
      send_all();
      other.join();
      send(channel, 0, kForever);  // Nothing overtakes this one, so it settles the count.
      channel.close_send();
    }
    for (const int which : {0, 1}) {
      EXPECT_EQ(received.at(which) + missed.at(which), 2 * kEach + 1);
      EXPECT_TRUE(overflow == Overflow::kDropOldest || missed.at(which) == 0);
    }
  }
}

}  // namespace
}  // namespace tensord::test
