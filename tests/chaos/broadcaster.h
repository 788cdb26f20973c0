// The chaos test's workers on broadcast channels.
#pragma once

#include <tensord/tensord.h>

#include <map>
#include <random>

#include "tests/chaos/model.h"

namespace tensord::chaos {

// Sends to a channel that blocks and to one that drops, or subscribes to both. A message is one
// number all over: its sender's life, and how many that life had sent before.
class Broadcaster {
 public:
  Broadcaster(const Store& store, Model& model, std::size_t place, Life life, std::uint64_t seed)
      : store_(store), model_(model), place_(place), life_(life), random_(seed) {}

  void send();
  void listen(bool comes_and_goes);

 private:
  struct Stream {
    std::optional<Channel> channel{};
    std::int64_t sent = 0;

    std::optional<Subscription> subscription{};
    std::map<std::int64_t, std::int64_t>
        due{};  // For each life, the stamp that must not be skipped.
    std::map<std::int64_t, std::int64_t> last{};
    std::uint64_t start = 0;  // No earlier message can come.
    std::uint64_t end = 0;
    std::uint64_t received = 0;
    std::uint64_t missed = 0;
    std::uint64_t skipped = 0;
    Tensor kept{};
    std::int64_t kept_stamp = 0;
  };

  std::int64_t pick(std::int64_t count) { return static_cast<std::int64_t>(random_() % count); }
  const Channel& channel(bool drops);
  void subscribe(bool drops);
  static void account_for(Stream& stream, const Message& message, std::int64_t stamp, bool drops);

  Store store_;
  Model& model_;
  std::size_t place_;
  Life life_;
  std::mt19937_64 random_;
  std::array<Stream, 2> streams_;  // By whether it drops.
};

}  // namespace tensord::chaos
