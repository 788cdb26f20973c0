// A channel's protocol: what happens to its slots in shared memory.
//
//   free -> filling -> ready -> held -> free
//
// Each step is one atomic change of one word, and a word that is taken names its session. So a
// process may die anywhere: a survivor moves `filling` back to `free` and `held` back to `ready`,
// again in one step. There is no head or tail that could be left behind. Instead a receiver looks
// through the words for the lowest sequence number, and so a slow sender or receiver holds up
// nothing but its own slot.
//
// A process that gives up a slot but still shows its bytes *pins* it, with a read lock on its first
// field. Senders pass over a pinned slot, and the pins of the dead go as their read locks do.
//
// tests/shm/models/ring.pml is a model of this file.
#pragma once

#include "os/deadline.h"
#include "shm/channel/ring_format.h"
#include "shm/lock/storage_lock.h"

namespace tensord::shm {

// One process's view of a channel in a segment that outlives it. Thread-safe.
class Ring {
 public:
  static constexpr std::uint64_t kAllRows = UINT64_MAX;

  enum class Outcome : std::uint16_t { kNothing, kTaken, kClosed };

  // It is returned in two registers.
  struct Claim {
    Outcome outcome = Outcome::kNothing;
    bool redelivered = false;
    std::uint32_t slot = 0;
    std::uint64_t sequence = 0;

    explicit operator bool() const noexcept { return outcome != Outcome::kNothing; }
  };

  struct Census {
    std::uint32_t filling = 0;
    std::uint32_t ready = 0;
    std::uint32_t held = 0;
    std::uint32_t pinned = 0;  // Of the free ones.
  };

  Ring(const Segment& segment, const Contents& channel) noexcept;

  // For a sender, who then calls publish() or free(). prefetch() lets it do other work while the
  // state words come from the receiver's core.
  void prefetch() const noexcept {
#if defined(__x86_64__)
    asm("prefetchw %0" : : "m"(*reinterpret_cast<const char*>(words_)));
#else
    __builtin_prefetch(words_, 1);
#endif
  }
  Claim claim_empty(Timeout timeout);
  std::uint64_t publish(std::uint32_t slot, std::uint64_t rows) noexcept;

  // For a receiver, who then calls free() or requeue(). After close(), it waits for the slots that
  // are being filled, and for those that other processes hold, which come back if they die.
  Claim claim_oldest(Timeout timeout);
  std::uint64_t rows(std::uint32_t slot) const noexcept {
    return ~rows_[slot].load(std::memory_order_relaxed);
  }

  // The locks of its fields.
  std::span<LockCell> cells_of(std::uint32_t slot) const noexcept {
    return {cells_ + std::size_t{slot} * fields_, fields_};
  }

  void free(std::uint32_t slot) noexcept;
  void requeue(std::uint32_t slot) noexcept;  // What the holder's death would do.
  void close() noexcept;

  // For a slot that the caller has. Nothing if the segment has no read lock left.
  std::optional<RecordIndex> pin(std::uint32_t slot) noexcept;
  void unpin(RecordIndex pin) noexcept;

  // Hints for the owner of a pin: whether a sender would take that slot now, having no other, and
  // whether receivers have messages coming without it.
  bool is_needed(std::uint32_t slot) const noexcept;
  bool is_busy() const noexcept;

  // For people. It first takes back the slots of the dead.
  Census census() noexcept;

  const RingHeader& header() const noexcept { return header_; }

 private:
  struct Candidate {
    std::uint32_t slot = 0;
    std::uint64_t word = UINT64_MAX;

    explicit operator bool() const noexcept { return word != UINT64_MAX; }
  };

  StorageLock lock_of(std::uint32_t slot) const noexcept { return {segment_, slot * fields_}; }
  bool is_pinned(std::uint32_t slot) const noexcept;
  Claim try_empty(SessionId self) noexcept;
  Claim try_oldest(SessionId self) noexcept;
  Claim drop_oldest(SessionId self) noexcept;
  Candidate oldest_ready() const noexcept;
  std::uint64_t redelivery(std::uint32_t slot) const noexcept;
  bool is_drained(SessionId self) const noexcept;
  template <auto kAttempt>
  Claim wait(std::atomic<std::uint32_t>& signal, SessionId self, Timeout timeout) noexcept;
  void reap_if_due() noexcept;
  void reap() noexcept;

  const Segment& segment_;
  Liveness& liveness_;
  Queue queue_;
  std::uint32_t fields_;
  LockCell* cells_;
  RingHeader& header_;
  std::atomic<std::uint64_t>* words_;
  std::atomic<std::uint64_t>* sequences_;  // Read only to redeliver.
  std::atomic<std::uint64_t>* rows_;       // Inverted, so that 0 is kAllRows.
  std::atomic<std::int64_t> next_reap_{0};
  std::atomic<int> short_spins_{0};  // How many of the next waits spin only briefly.
};

}  // namespace tensord::shm
