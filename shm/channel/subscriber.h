// One seat in the audience of a broadcast channel: taking its messages, and counting its losses.
#pragma once

#include <mutex>
#include <vector>

#include "shm/channel/ring.h"

namespace tensord::shm {

// Thread-safe. The ring must outlive it. In a forked child it may only be destroyed.
class Subscriber {
 public:
  struct Receipt {
    std::uint64_t sequence = UINT64_MAX;
    std::uint64_t missed = 0;  // Messages that were dropped since the one before.
    std::uint32_t deliveries = 0;
  };

  // It gets every message whose commit begins after this returns. Throws if no seat is left.
  explicit Subscriber(Ring& ring);
  Subscriber(const Subscriber&) = delete;
  Subscriber& operator=(const Subscriber&) = delete;
  ~Subscriber();

  bool is_inherited() const noexcept { return generation_ != fork_generation(); }

  // Its oldest message, without a wait. The caller then calls release() or requeue().
  Ring::Claim try_take() noexcept;
  const Receipt& receipt(std::uint32_t slot) const noexcept { return receipts_[slot]; }
  void release(std::uint32_t slot) noexcept;
  void requeue(std::uint32_t slot) noexcept;  // For this subscriber alone.

  // Whether try_take() would have something to report.
  bool has_news() const noexcept { return oldest() || has_ended(); }

  // It gets no more messages, but keeps those that it has.
  void stop() noexcept;
  bool has_stopped() const noexcept { return !audience_.is_listening(seat_); }

 private:
  bool is_waiting(std::uint32_t slot) const noexcept;
  Ring::Candidate oldest() const noexcept;
  bool has_ended() const noexcept;
  bool try_hold(Ring::Candidate candidate) noexcept;
  void let_go(std::uint32_t slot) noexcept;
  std::uint64_t count_missed(std::uint64_t sequence) noexcept;

  Ring& ring_;
  const Audience& audience_;
  Audience::Seat seat_;
  std::uint64_t bit_;
  std::uint64_t start_ = 0;  // Messages before this number were for the seat's last owner.
  std::uint32_t generation_ = fork_generation();

  std::mutex mutex_;
  std::vector<Receipt> receipts_;  // For each slot. Whoever has the slot may read its own.
  std::uint64_t end_ = 0;          // One more than the highest number that was taken.
  std::uint64_t accounted_ = 0;    // Of the numbers from start_ to end_: taken, or reported missed.
};

}  // namespace tensord::shm
