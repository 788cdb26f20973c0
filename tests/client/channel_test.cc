// Channels: order, overflow, closing, errors, and deaths at chosen and at random moments.
#include <csignal>
#include <random>
#include <thread>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

class Channels : public StoreTest {
 protected:
  Channel numbers(std::int64_t slots, Overflow overflow = Overflow::kBlock) const {
    return store.channel("c", {2}, DType::kInt32, {slots, overflow});
  }

  static std::uint64_t send(const Channel& channel, int value) {
    Slot slot = channel.send(kNoWait);
    slot.tensor().fill_(value);
    return slot.commit();
  }

  static int receive(const Channel& channel) { return channel.receive(kNoWait).span<int>()[0]; }
};

TEST_F(Channels, MessagesComeInTheOrderOfTheirCommits) {
  const Channel channel = numbers(3);
  Slot slow = channel.send();
  slow.copy_(std::vector{7, 8});
  EXPECT_EQ(send(channel, 1), 0);
  EXPECT_EQ(slow.commit(), 1);
  EXPECT_EQ(send(channel, 2), 2);
  EXPECT_ERROR(kTimeout, "of its 3 slots, 0 are being filled, 3 wait for a receiver",
               channel.send(1ms));
  const Message held = store.channel("c").receive();
  EXPECT_EQ(std::tuple(held.sequence(), held.redelivered(), held.tensor().tolist<int>()),
            std::tuple(0, false, std::vector{1, 1}));
  EXPECT_EQ(receive(channel), 7);
  for (int i = 3; i < 20; ++i) {  // The held slot is in nobody's way.
    send(channel, i);
    EXPECT_EQ(receive(channel), i - 1);
  }
  const ChannelStatus status = channel.status();
  EXPECT_EQ(std::tuple(status.pending, status.held, status.sent, status.dropped),
            std::tuple(1, 1, 20, 0));
}

TEST_F(Channels, FieldsAndRows) {
  const Channel channel = store.channel(
      "c", {{"images", {4, 2}, DType::kUInt8}, {"labels", {4}, DType::kInt64}}, {.slots = 1});
  for (const std::optional<std::int64_t> rows :
       {std::optional(2L), std::optional(0L), std::optional<long>()}) {
    Slot slot = channel.send({.rows = rows});
    slot["images"].fill_(9);
    slot.copy_("labels", std::vector<std::int64_t>(rows.value_or(4), 5));
    EXPECT_ERROR(kInvalidArgument, "pick one of \"images\", \"labels\"", slot.tensor());
    EXPECT_ERROR(kNotFound, "no field \"image\"", slot["image"]);
    slot.commit();
    const Message message = channel.receive();
    EXPECT_EQ(message.rows(), rows);
    EXPECT_EQ(message["images"].tolist<int>(), std::vector(2 * rows.value_or(4), 9));
    EXPECT_EQ(message["labels"].tolist<int>(), std::vector(rows.value_or(4), 5));
  }
  EXPECT_ERROR(kInvalidArgument, "rows is 5", channel.send({.rows = 5}));
  EXPECT_ERROR(kInvalidArgument, "share no first dimension",
               store.channel("d", {}, DType::kInt8).send({.rows = 0}));
  EXPECT_EQ(store.channel("e", {4, 3}, DType::kInt8).send({.rows = 2}).span<std::int8_t>().size(),
            6);
}

TEST_F(Channels, WrongDataAndLayoutsAreRefused) {
  const Channel channel = numbers(2);
  Slot slot = channel.send();
  EXPECT_ERROR(kInvalidArgument, "is int32 of shape [2] but the source is float32",
               slot.copy_(std::vector{1.0F, 2.0F}));
  EXPECT_ERROR(kInvalidArgument, "the source is int32 of shape [1]", slot.copy_(std::vector{1}));
  EXPECT_ERROR(kInvalidArgument, "accessed as float32", slot.span<float>());
  slot.commit();
  EXPECT_ERROR(kInvalidArgument, "committed or released", slot.commit());
  EXPECT_ERROR(kInvalidArgument, "committed or released", slot.tensor());

  EXPECT_EQ(store.channel("c", {2}, DType::kInt32).slots(), 2);
  EXPECT_ERROR(kAlreadyExists, "for int32 [2], not a channel of 2 slots that blocks, for int32 [3]",
               store.channel("c", {3}, DType::kInt32));
  EXPECT_ERROR(kAlreadyExists, "int8", store.channel("c", {2}, DType::kInt8));
  EXPECT_ERROR(kAlreadyExists, "not a channel of 3 slots", numbers(3));
  EXPECT_ERROR(kAlreadyExists, "that drops", numbers(2, Overflow::kDropOldest));
  for (const std::int64_t slots : {0L, -1L, 4097L, (1L << 32) + 1})
    EXPECT_ERROR(kInvalidArgument, "1 to 4096 slots", numbers(slots));
  EXPECT_ERROR(kInvalidArgument, "1 to 64 fields", store.channel("d", std::vector<MemberSpec>()));
  EXPECT_ERROR(kInvalidArgument, "repeated", store.channel("d", {{"a", {1}}, {"a", {1}}}));
  EXPECT_ERROR(kInvalidArgument, "overflows", store.channel("d", {1L << 58}, DType::kInt8));
  EXPECT_ERROR(kOutOfMemory, "is free", store.channel("d", {1L << 50}, DType::kInt8));
  EXPECT_ERROR(kNotFound, "nothing has this name", store.channel("d"));

  store.create("t", {});
  EXPECT_ERROR(kInvalidArgument, "it is a tensor, not a channel", store.channel("t"));
  EXPECT_ERROR(kAlreadyExists, "taken by a float32 tensor",
               store.channel("t", {}, DType::kFloat32));
  EXPECT_ERROR(kInvalidArgument, "it is a channel, not a tensor", store.open("c"));
  EXPECT_ERROR(kInvalidArgument, "it is a channel, not a bundle", store.bundle("c"));
  EXPECT_ERROR(kInvalidArgument, "cannot be saved", store.save("c", "unused"));
  EXPECT_ERROR(kAlreadyExists, "taken by a channel", store.put("c", 1, {.overwrite = true}));
}

TEST_F(Channels, DropOldestSparesHeldSlotsAndCounts) {
  const Channel channel = numbers(3, Overflow::kDropOldest);
  send(channel, 0);
  const Message held = channel.receive();
  for (int i = 1; i <= 10; ++i) send(channel, i);
  EXPECT_EQ(channel.status().dropped, 8);
  EXPECT_EQ(held.span<int>()[0], 0);
  const Message second = channel.receive();
  const Message third = channel.receive();
  EXPECT_EQ(std::pair(second.sequence(), third.span<int>()[0]), std::pair(9UL, 10));
  EXPECT_ERROR(kTimeout, "3 are being read", channel.send(kNoWait));
}

TEST_F(Channels, ClosingLetsEverythingDrain) {
  const Channel channel = numbers(2);
  send(channel, 1);
  Slot late = channel.send();
  Child blocked(
      [&] { require(throws([&] { (void)channel.send(); }, ErrorCode::kClosed, "is closed")); });
  EXPECT_TRUE(eventually([&] { return blocked.is_asleep(); }));
  channel.close_send();
  EXPECT_EQ(blocked.wait(), 0);
  Child doomed = keeper([&] { return channel.receive(); });
  EXPECT_ERROR(kTimeout, "1 are being filled", channel.receive(kNoWait));
  late.tensor().fill_(2);
  late.commit();
  Message held = channel.receive();
  EXPECT_EQ(held.span<int>()[0], 2);
  EXPECT_FALSE(channel.next());  // Or two holders could wait for each other.
  held.release();
  EXPECT_ERROR(kTimeout, "1 are being read", channel.receive(kNoWait));
  doomed.kill();
  EXPECT_EQ(receive(channel), 1);
  EXPECT_ERROR(kClosed, "no message left", channel.receive());
}

TEST_F(Channels, ASenderThatDiesOrThrowsSendsNothing) {
  const Channel channel = numbers(1);
  EXPECT_ERROR(kInvalidArgument, "", channel.send().copy_(std::vector{1}));
  Child sender = keeper([&] {
    Slot slot = channel.send(kNoWait);
    Guard mid_op = slot.tensor().write();
    return std::pair(std::move(slot), std::move(mid_op));
  });
  sender.stop();
  EXPECT_ERROR(kTimeout, "1 are being filled", channel.send(20ms));
  sender.kill();
  EXPECT_ERROR(kTimeout, "0 are being filled, 0 wait", channel.receive(kNoWait));
  Slot slot = channel.send(kNoWait);
  slot.tensor()[0].fill_(4);  // It is not torn.
  EXPECT_EQ(slot.commit(), 0);
}

TEST_F(Channels, ADeadReceiversMessageGoesToOneThatWaits) {
  const Channel channel = numbers(2);
  send(channel, 5);
  Child first = keeper([&] { return channel.receive(); });
  Child second([&] {
    const Message message = channel.receive();
    require(message.redelivered() && message.sequence() == 0 && message.span<int>()[1] == 5);
  });
  EXPECT_TRUE(eventually([&] { return second.is_asleep(); }));
  first.kill();
  EXPECT_EQ(second.wait(), 0);
  send(channel, 6);
  EXPECT_FALSE(channel.receive().redelivered());
}

TEST_F(Channels, ABusyChannelRedeliversToo) {
  const Channel channel = numbers(2);
  send(channel, 5);
  keeper([&] { return channel.receive(); }).kill();
  EXPECT_TRUE(eventually([&] {
    send(channel, 6);
    return channel.receive().redelivered();
  }));
}

TEST_F(Channels, AForkedChildHoldsNothingOfItsParents) {
  const Channel channel = numbers(2);
  send(channel, 1);
  Message message = channel.receive();
  Slot slot = channel.send();
  Child child([&] {
    message.release();
    require(throws([&] { slot.commit(); }, ErrorCode::kInvalidArgument, "forked from"));
  });
  EXPECT_EQ(child.wait(), 0);
  EXPECT_EQ(std::pair(channel.status().held, channel.status().filling), std::pair(1UL, 1UL));
}

TEST_F(Channels, TheyOutliveTheDaemonAndTheirName) {
  std::optional<Channel> channel = numbers(2, Overflow::kDropOldest);
  daemon.kill();
  EXPECT_EQ(Child([&] { send(*channel, 3); }).wait(), 0);
  channel.reset();
  daemon.start();
  EXPECT_EQ(std::pair(store.list().at(0).kind, store.list().at(0).nbytes),
            std::pair(EntryKind::kChannel, 16UL));
  EXPECT_EQ(store.status().channel_count, 1);
  channel = store.channel("c");
  EXPECT_EQ(channel->overflow(), Overflow::kDropOldest);
  store.remove("c");
  std::optional<Message> message = store.claim_channel(channel->make_reference()).receive(kNoWait);
  channel.reset();
  EXPECT_EQ(message->span<int>()[0], 3);
  message.reset();
  EXPECT_EQ(store.status().used_bytes, 0);
}

TEST_F(Channels, RecycledMemoryMakesAnEmptyChannel) {
  for (int round = 0; round < 3; ++round) {
    const Channel channel = store.channel(kUnnamed, {kMiB}, DType::kInt32);
    EXPECT_EQ(send(channel, 1), 0);
    channel.close_send();
  }
}

TEST_F(Channels, KeptTensorsKeepTheirValuesAndChangeNoMessage) {
  for (const std::int64_t size : {3, 100'000}) {
    const Channel channel = store.channel(kUnnamed, {size}, DType::kInt32, {.slots = 1});
    std::vector<Tensor> sent;
    std::vector<Tensor> received;
    for (int i = 0; i < 3; ++i) {
      Slot slot = channel.send(kNoWait);
      sent.push_back(slot.tensor().fill_(i));
      slot.commit();
      sent.back().add_(10);
      received.push_back(channel.receive(kNoWait).tensor());
    }
    for (int i = 0; i < 3; ++i) {
      EXPECT_EQ(sent[i].tolist<int>(), std::vector(size, i + 10));
      EXPECT_EQ(received[i].tolist<int>(), std::vector(size, i));
    }
  }
}

TEST_F(Channels, SpansAndTensorsOfASlotAreTheSameElements) {
  const Channel channel = numbers(1);
  for (const bool is_span_first : {true, false}) {
    Slot slot = channel.send(kNoWait);
    if (!is_span_first) slot.tensor();
    const std::span<int> values = slot.span<int>();
    const Tensor tensor = slot.tensor().fill_(1);
    ++values[1];
    tensor.mul_(3);
    slot.commit();
    Message message = channel.receive(kNoWait);
    message.span<int>()[0] = 9;
    EXPECT_EQ(message.tensor().tolist<int>(), (std::vector{9, 6}));
    message.requeue();
    EXPECT_EQ(channel.receive(kNoWait).tensor().tolist<int>(), (std::vector{3, 6}));
  }
  channel.send(kNoWait).commit();
  EXPECT_EQ(channel.receive(kNoWait).tensor().tolist<int>(), (std::vector{0, 0}));
}

TEST_F(Channels, ThreadsKeepEachSendersOrder) {
  constexpr int kEach = 20'000;
  const Channel channel = numbers(5);
  std::vector<std::jthread> senders;
  senders.reserve(3);
  for (int sender = 0; sender < 3; ++sender) {
    senders.emplace_back([&channel, sender] {
      for (int i = 0; i < kEach; ++i) {
        Slot slot = channel.send();
        slot.span<int>()[0] = sender;
        slot.span<int>()[1] = i;
        slot.commit();
      }
    });
  }
  std::array<int, 3> next{};
  int out_of_order = 0;
  for (int i = 0; i < 3 * kEach; ++i) {
    const Message message = channel.receive();
    out_of_order += message.span<int>()[1] != next.at(message.span<int>()[0])++ ? 1 : 0;
  }
  EXPECT_EQ(out_of_order, 0);
}

// A message is its own number, all over. The ledger has what happened to each.
TEST_F(Channels, RandomKillsLoseNothingAndShowNothingHalfWritten) {
  constexpr int kKills = 400;
  constexpr std::int64_t kMost = 4'000'000;
  enum Column { kAboutToCommit, kCommitted, kTaken, kTakenAsNew, kConsumed, kColumns };
  const Channel channel = store.channel("c", {4096}, DType::kInt32, {.slots = 4});
  const Tensor ledger = store.create("ledger", {kMost + 1, kColumns}, DType::kInt32);
  const auto cell = [cells = ledger.span<int>()](std::int64_t id, int column) {
    return std::atomic_ref(cells[id * kColumns + column]);
  };
  const auto next_id = cell(kMost, 0);
  const auto sender = [&] {
    for (int id = next_id++; id < kMost; id = next_id++) {
      Slot slot = channel.send();
      id % 2 == 0 ? void(slot.tensor().fill_(id))
                  : void(std::fill_n(slot.span<int>().data(), 4096, id));
      ++cell(id, kAboutToCommit);
      slot.commit();
      ++cell(id, kCommitted);
    }
    sleep_forever();
  };
  const auto receiver = [&] {
    while (const std::optional<Message> message = channel.next()) {
      const std::span<const int> values = message->span<const int>();
      const int id = values[0];
      require(cell(id, kAboutToCommit) == 1, "a message came before its commit");
      require(cell(id, kTaken)++ == 0 || message->redelivered(), "a message came twice, unmarked");
      require(std::count(values.begin(), values.end(), id) == 4096, "a message was half-written");
      if (!message->redelivered()) ++cell(id, kTakenAsNew);
      ++cell(id, kConsumed);
    }
  };

  std::array<std::optional<Child>, 6> children;
  const auto start = [&](std::size_t i) {
    i < 3 ? children[i].emplace(sender) : children[i].emplace(receiver);
  };
  const auto kill = [&](std::size_t i) {
    ::kill(children[i]->pid(), SIGKILL);
    return children[i]->wait() == -SIGKILL;
  };
  for (std::size_t i = 0; i < children.size(); ++i) start(i);
  std::mt19937 random(std::random_device{}());
  for (int round = 0; round < kKills; ++round) {
    if (round == kKills / 2) daemon.kill();
    const std::uint64_t sent = channel.status().sent;
    ASSERT_TRUE(eventually([&] { return channel.status().sent > sent || next_id >= kMost; }))
        << "it is wedged";
    const std::size_t victim = random() % children.size();
    ASSERT_TRUE(kill(victim));
    start(victim);
  }
  for (std::size_t i = 0; i < 3; ++i) ASSERT_TRUE(kill(i));
  channel.close_send();
  for (std::size_t i = 3; i < 6; ++i) ASSERT_EQ(children[i]->wait(), 0);

  int redelivered = 0;
  for (std::int64_t id = 0; id < std::min<std::int64_t>(next_id, kMost); ++id) {
    ASSERT_GE(cell(id, kConsumed), cell(id, kCommitted)) << "message " << id << " was lost";
    redelivered += cell(id, kConsumed) > cell(id, kTakenAsNew) ? 1 : 0;
  }
  EXPECT_GT(redelivered, 0) << "no kill hit a receiver that held a message";
}

TEST_F(Channels, DeliveriesCountDeathsAndRequeuesOfOneMessage) {
  const Channel channel = numbers(1);
  send(channel, 1);
  keeper([&] { return channel.receive(); }).kill();
  channel.receive().requeue();
  EXPECT_EQ(channel.receive().deliveries(), 3);
  send(channel, 2);
  Message next = channel.receive();
  EXPECT_EQ(next.deliveries(), 1);
  next.requeue();
  EXPECT_EQ(channel.receive().deliveries(), 2);
}

TEST_F(Channels, AReceiverCanTellThatItsSendersHaveDied) {
  const Channel channel = numbers(4);
  const auto complaint = [&] {
    try {
      while (true) receive(channel);
    } catch (const Error& error) {
      return std::string(error.what());
    }
  };
  EXPECT_THAT(complaint(), testing::Not(HasSubstr("senders")));
  Child first = keeper([&] { return send(channel, 1) + send(store.channel("c"), 2); });
  Child second = keeper([&] { return send(channel, 3); });
  EXPECT_EQ(channel.status().senders, 2);
  first.kill();
  EXPECT_EQ(channel.status().senders, 1);
  EXPECT_THAT(complaint(), testing::Not(HasSubstr("senders")));
  second.kill();
  EXPECT_EQ(channel.status().senders, 0);
  EXPECT_THAT(complaint(), HasSubstr("all of its senders have died or exited, such as pid "));
}

TEST_F(Channels, TheTriesReturnNothingInPlaceOfATimeout) {
  const Channel channel = numbers(1);
  EXPECT_FALSE(channel.try_receive());
  channel.try_send(1).value().commit();
  EXPECT_FALSE(channel.try_send());
  EXPECT_EQ(channel.try_receive().value().rows(), 1);
  channel.close_send();
  EXPECT_ERROR(kClosed, "is closed", channel.try_send());
  EXPECT_ERROR(kClosed, "is closed", channel.try_receive());
}

TEST_F(Channels, OneWhoseNameHasGoneIsStale) {
  const Channel channel = numbers(1);
  EXPECT_FALSE(channel.stale());
  store.remove("c");
  EXPECT_TRUE(channel.stale());
}

}  // namespace
}  // namespace tensord::test
