// What the store should hold, and who is doing what. It is in anonymous shared memory, apart from
// tensord, and each worker updates it around its calls. A worker may be killed between the two, so
// the model often says "this, or that".
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace tensord::chaos {

enum class Role {
  kWriter,
  kReader,
  kForker,
  kPublisher,
  kSubscriber,
  kOwner,
  kSender,
  kReceiver,
  kBatcher,
  kHoarder,
  kBanker,
  kAppender,
  kBroadcaster,
  kListener,
  kPython,  // workers.py has a role for each such place.
};

inline constexpr std::array kRoles = {
    Role::kWriter,      Role::kWriter,      Role::kReader,     Role::kReader,   Role::kForker,
    Role::kPublisher,   Role::kPublisher,   Role::kSubscriber, Role::kOwner,    Role::kSender,
    Role::kSender,      Role::kReceiver,    Role::kReceiver,   Role::kBatcher,  Role::kBatcher,
    Role::kHoarder,     Role::kBanker,      Role::kBanker,     Role::kAppender, Role::kAppender,
    Role::kBroadcaster, Role::kBroadcaster, Role::kListener,   Role::kListener, Role::kPython,
    Role::kPython,      Role::kPython};
inline constexpr std::size_t kFirstPython = 24;

// Each has one value all over, which every write raises.
inline constexpr std::array kCounters = {"small", "large", "state:a", "state:b"};

// Every process that takes locks has its own, from 1. A Python worker is slow to start, so it
// outlives a gentle stop, and goes on in a new life.
using Life = std::uint32_t;

struct Model {
  struct Counter {
    std::atomic<Life> writer;
    std::array<std::atomic<Life>, kRoles.size()> readers;
    std::atomic<std::int64_t> value;  // These two were acknowledged, and can only have risen since.
    std::atomic<std::uint64_t> version;
  };

  // The bits of a message's history.
  enum : std::uint8_t { kAboutToCommit = 1, kCommitted = 2, kTaken = 4, kConsumed = 8 };

  std::array<Counter, kCounters.size()> counters;
  std::atomic<std::uint64_t> published;  // The highest version that was acknowledged.

  // The value under an owner's name, or 0 for none: as acknowledged, and as a call in flight may
  // make it. Each life has a name of its own, since a call can still be applied after its caller's
  // death.
  struct Owned {
    std::atomic<std::int64_t> value;
    std::atomic<std::int64_t> next;
  };
  std::array<Owned, 1 << 24> owned;
  std::atomic<Life> last_owner;

  // Each put_many draws a number as it begins, and puts that under all the names. Once it is
  // acknowledged, it notes the last number that has been drawn by then.
  std::atomic<std::int64_t> batches;
  std::atomic<std::int64_t> acknowledged_batch;  // The highest.
  std::array<std::atomic<std::int64_t>, 1 << 26> batch_ended_at;

  // Of the atomic bundle: the highest count of transfers that was acknowledged, the number that the
  // one in progress would have, and how many were found to have been cut short.
  std::atomic<std::int64_t> transfers;
  std::atomic<std::int64_t> open_transfer;
  std::atomic<std::uint64_t> undone_transfers;

  // Each append draws a number. The rest are the most rows that were acknowledged: of the ring, and
  // of each growing table, by the number of its first append.
  std::atomic<std::int64_t> appends;
  std::atomic<std::int64_t> ring_rows;
  std::array<std::atomic<std::int64_t>, 1 << 27> log_rows;

  // For each broadcast channel and place, the last message whose commit may have begun.
  std::array<std::array<std::atomic<std::int64_t>, kRoles.size()>, 2> last_broadcast;
  std::atomic<std::uint64_t> broadcasts;  // That subscribers have checked.

  std::array<std::atomic<std::uint64_t>, kRoles.size()> steps;
  std::atomic<std::uint64_t> repairs;
  std::atomic<std::uint64_t> redeliveries;

  // For a Python worker: the life that it is to take up after its next stop, and the one that it
  // has. It is sent no signal until they are the same.
  std::array<std::atomic<Life>, kRoles.size()> next_life;
  std::array<std::atomic<Life>, kRoles.size()> life;

  // Set before the kill or the gentle stop.
  // Only such a life may lose a lock, and one under SIGSTOP never does.
  std::atomic<Life> lives;
  std::array<std::atomic<bool>, 1 << 24> doomed;

  std::atomic<std::int64_t> messages;
  std::array<std::atomic<std::uint8_t>, 1 << 28> history;
};

template <typename T>
void raise_to(std::atomic<T>& cell, T value) {
  for (T seen = cell; seen < value && !cell.compare_exchange_weak(seen, value);) {
  }
}

}  // namespace tensord::chaos
