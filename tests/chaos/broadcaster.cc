#include "tests/chaos/broadcaster.h"

#include <algorithm>
#include <thread>

#include "tests/support/process.h"

namespace tensord::chaos {
namespace {

using namespace std::chrono_literals;
using test::require;

constexpr std::int64_t kWidth = 9000;  // Too large for its views to be copies.
constexpr std::int64_t kSlots = 4;
constexpr int kLifeShift = 32;

bool is_all(std::span<const std::int64_t> values, std::int64_t stamp) {
  return std::ranges::count(values, stamp) == kWidth;
}

}  // namespace

void Broadcaster::send() {
  const bool drops = pick(2) == 0;
  Slot slot = channel(drops).send();
  const std::int64_t stamp = std::int64_t{life_} << kLifeShift | streams_.at(drops).sent;
  std::ranges::fill(slot.span<std::int64_t>(), stamp);
  if (pick(16) == 0) return;
  model_.last_broadcast.at(drops).at(place_) = stamp;
  slot.commit();
  ++streams_.at(drops).sent;
}

void Broadcaster::listen(bool comes_and_goes) {
  const bool drops = pick(3) == 0;
  Stream& stream = streams_.at(drops);
  if (!stream.subscription || pick(500) == 0) subscribe(drops);
  if (comes_and_goes && pick(8) == 0) stream.subscription = channel(drops).subscribe();
  std::optional<Message> message = stream.subscription->try_receive();
  if (!message) return std::this_thread::sleep_for(100us);
  const std::span values = message->span<const std::int64_t>();
  const std::int64_t stamp = values[0];
  require(is_all(values, stamp), "a broadcast message was half-written");
  if (pick(16) == 0) return message->requeue();
  account_for(stream, *message, stamp, drops);
  require(
      !stream.kept.defined() || is_all(stream.kept.span<const std::int64_t>(), stream.kept_stamp),
      "a kept broadcast message changed");
  if (pick(8) == 0) {
    stream.kept = message->tensor();
    stream.kept_stamp = stamp;
    std::this_thread::sleep_for(pick(300) * 1us);
  }
  require(is_all(values, stamp), "a held broadcast message changed");
  ++model_.broadcasts;
}

void Broadcaster::account_for(Stream& stream, const Message& message, std::int64_t stamp,
                              bool drops) {
  const std::int64_t life = stamp >> kLifeShift;
  require(stamp > std::exchange(stream.last[life], stamp),
          "a broadcast message came twice, or out of order");
  if (const auto due = stream.due.find(life); due != stream.due.end() && stamp > due->second)
    stream.skipped += stamp - due->second;
  stream.due[life] = std::max(stream.due[life], stamp + 1);
  stream.missed += message.missed();
  stream.end = std::max(stream.end, message.sequence() + 1);
  require(message.sequence() >= stream.start, "a message came from before its subscription");
  require(++stream.received + stream.missed <= stream.end - stream.start,
          "more messages were reported missed than were sent");
  // A loss may be reported late, once for each slot that another sender has.
  require(stream.skipped <= (drops ? stream.missed + kSlots : 0), "a subscriber lost a message");
}

void Broadcaster::subscribe(bool drops) {
  Stream& stream = streams_.at(drops);
  stream = {.channel = channel(drops), .start = channel(drops).status().sent};
  stream.subscription = channel(drops).subscribe();
  for (const std::int64_t stamp : model_.last_broadcast.at(drops))
    stream.due[stamp >> kLifeShift] = stamp + 1;
}

const Channel& Broadcaster::channel(bool drops) {
  std::optional<Channel>& channel = streams_.at(drops).channel;
  if (!channel) {
    channel = store_.channel(drops ? "frames" : "news", {kWidth}, DType::kInt64,
                             {kSlots, drops ? Overflow::kDropOldest : Overflow::kBlock, true});
  }
  return *channel;
}

}  // namespace tensord::chaos
