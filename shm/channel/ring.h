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
// In a broadcast channel no slot is ever `held`. It stays `ready` while its subscribers read it,
// and goes from there to `filling`: see audience.h.
//
// tests/shm/models/ring.pml is a model of this file.
#pragma once

#include <functional>

#include "os/deadline.h"
#include "os/futex.h"
#include "shm/channel/audience.h"
#include "shm/lock/storage_lock.h"

namespace tensord::shm {

class Subscriber;

// One process's view of a channel in a segment that outlives it. Thread-safe.
class Ring {
 public:
  static constexpr std::uint64_t kAllRows = UINT64_MAX;

  enum class Outcome : std::uint16_t { kNothing, kTaken, kClosed };
  enum class Side : std::uint8_t { kSenders, kReceivers };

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
    std::uint32_t pinned = 0;  // Of the others.
  };

  // A ready slot, and its word.
  struct Candidate {
    std::uint32_t slot = 0;
    std::uint64_t word = UINT64_MAX;

    explicit operator bool() const noexcept { return word != UINT64_MAX; }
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
  Claim claim_for(Subscriber& subscriber, Timeout timeout) noexcept;
  std::uint32_t count_redelivery(std::uint32_t slot) noexcept;  // Returns the deliveries so far.
  std::uint64_t rows(std::uint32_t slot) const noexcept {
    return ~rows_[slot].load(std::memory_order_relaxed);
  }

  // As the claims with no wait, but quicker: they may take a few milliseconds to notice a death.
  Claim poll_empty();
  Claim poll_oldest();
  Claim poll_for(Subscriber& subscriber) noexcept;

  // Whether a claim would have something to report. `self` is this process's session.
  bool has_news(Side side, SessionId self) const noexcept;

  // Sleeps until the condition holds. It is asked whenever that side is woken, and now and then.
  void sleep_until(Side side, const std::function<bool()>& condition) noexcept;
  void wake(Side side) noexcept { notify(signal_of(side)); }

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
  const Queue& queue() const noexcept { return queue_; }
  Liveness& liveness() const noexcept { return liveness_; }

  // The rest is for a Subscriber.
  const std::optional<Audience>& audience() const noexcept { return audience_; }
  std::uint64_t word(std::uint32_t slot) const noexcept { return words_[slot].load(); }
  std::uint64_t least_number(std::uint32_t slot) const noexcept { return sequences_[slot].load(); }

  // Among the slots that `is_eligible` accepts. A sender's earlier message may arrive in a slot
  // that we have just passed. But it is there before any later number is drawn, so one more look at
  // the slots before the candidate finds it.
  template <typename Predicate>
  Candidate oldest_ready(const Predicate& is_eligible) const noexcept {
    Candidate best;
    const auto look = [&, words = words_](std::uint32_t end) {
      for (std::uint32_t slot = 0; slot < end; ++slot) {
        const std::uint64_t word = words[slot].load();
        if (state_of(word) == SlotState::kReady && word < best.word && is_eligible(slot))
          best = {slot, word};
      }
    };
    look(queue_.slots);
    look(best.slot);
    return best;
  }

 private:
  std::atomic<std::uint32_t>& signal_of(Side side) const noexcept {
    return side == Side::kSenders ? header_.for_senders : header_.for_receivers;
  }
  StorageLock lock_of(std::uint32_t slot) const noexcept { return {segment_, slot * fields_}; }
  bool is_pinned(std::uint32_t slot) const noexcept;
  bool is_being_read(std::uint32_t slot) const noexcept;
  bool is_shown(std::uint32_t slot) const noexcept;
  bool is_vacant(std::uint32_t slot, std::uint64_t word) const noexcept;
  bool has_empty() const noexcept;
  Candidate droppable() const noexcept;
  std::uint64_t draw_for_audience(std::uint32_t slot) noexcept;
  Claim try_empty(SessionId self) noexcept;
  Claim try_oldest(SessionId self) noexcept;
  Claim drop_oldest(SessionId self) noexcept;
  Candidate oldest_ready() const noexcept;
  std::uint64_t redelivery(std::uint32_t slot) const noexcept;
  bool is_drained(SessionId self) const noexcept;
  template <typename Attempt>
  Claim wait(Side side, const Attempt& attempt, Timeout timeout) noexcept;
  template <typename Attempt>
  Claim sleep(Side side, const Attempt& attempt, const Deadline& deadline) noexcept;
  void reap_if_due(Side side) noexcept;
  void reap(Side side) noexcept;

  const Segment& segment_;
  Liveness& liveness_;
  Queue queue_;
  std::uint32_t fields_;
  LockCell* cells_;
  RingHeader& header_;
  std::atomic<std::uint64_t>* words_;
  std::atomic<std::uint64_t>* sequences_;  // Read only to redeliver, and see kCommitting.
  std::atomic<std::uint64_t>* rows_;       // Inverted, so that 0 is kAllRows.
  std::optional<Audience> audience_;
  std::array<std::atomic<std::int64_t>, 2> next_reap_{};  // For each Side.
  std::atomic<int> short_spins_{0};  // How many of the next waits spin only briefly.
};

}  // namespace tensord::shm
