#include "shm/channel/ring.h"

#include <sched.h>

#include <algorithm>
#include <ctime>
#include <thread>

#include "core/fail.h"
#include "os/futex.h"

// Atomics are sequentially consistent unless marked.

namespace tensord::shm {
namespace {

using namespace std::chrono_literals;

constexpr auto kRelaxed = std::memory_order_relaxed;

// A waiter spins, then offers its core to whoever else wants it, then sleeps. A long spin outlasts
// the other side's turn in Python, but is wasted if that side needs this core. So after one that
// was in vain, the next few are short.
constexpr int kLongSpin = 144;
constexpr int kShortSpin = 36;
constexpr int kShortSpinsAfterWaste = 31;
constexpr auto kYieldTime = 50us;

// For a waiter who was woken for something that another one took. Asking to be woken again at once
// would cost the busy processes a system call for each message.
constexpr auto kLosersNap = 200us;

SlotState state_of(std::uint64_t word) noexcept {
  return static_cast<SlotState>(word & kStateMask);
}

std::uint64_t value_of(std::uint64_t word) noexcept { return word >> kOwnerShift; }

std::uint64_t make_word(SlotState state, std::uint64_t value) noexcept {
  return value << kOwnerShift | static_cast<std::uint64_t>(state);
}

// A few times cheaper than the exact clock.
std::int64_t coarse_nanoseconds() noexcept {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

std::atomic<std::uint64_t>* array_in(const Segment& segment, const Queue& queue,
                                     std::uint64_t index) noexcept {
  return reinterpret_cast<std::atomic<std::uint64_t>*>(segment.data().data() + sizeof(RingHeader) +
                                                       index * ring_array_bytes(queue.slots));
}

}  // namespace

Ring::Ring(const Segment& segment, const Contents& channel) noexcept
    : segment_(segment),
      liveness_(segment.liveness()),
      queue_(*channel.queue),
      fields_(static_cast<std::uint32_t>(channel.members.size())),
      cells_(&segment.cell(0)),
      header_(*reinterpret_cast<RingHeader*>(segment.data().data())),
      words_(array_in(segment, queue_, 0)),
      sequences_(array_in(segment, queue_, 1)),
      rows_(array_in(segment, queue_, 2)) {}

[[gnu::flatten]] Ring::Claim Ring::claim_empty(Timeout timeout) {
  const SessionId self = liveness_.self();
  const Claim claim = try_empty(self);
  return claim ? claim : wait<&Ring::try_empty>(header_.for_senders, self, timeout);
}

[[gnu::flatten]] Ring::Claim Ring::claim_oldest(Timeout timeout) {
  const SessionId self = liveness_.self();
  reap_if_due();  // Also here, since a busy channel may never make a receiver wait.
  const Claim claim = try_oldest(self);
  return claim ? claim : wait<&Ring::try_oldest>(header_.for_receivers, self, timeout);
}

std::uint64_t Ring::publish(std::uint32_t slot, std::uint64_t rows) noexcept {
  // Death after this line skips a number.
  const std::uint64_t sequence = header_.next_sequence.fetch_add(1);
  sequences_[slot].store(sequence, kRelaxed);
  if (this->rows(slot) != rows) rows_[slot].store(~rows, kRelaxed);
  words_[slot].store(make_word(SlotState::kReady, sequence), std::memory_order_release);
  notify(header_.for_receivers);
  if (queue_.drops_oldest) notify(header_.for_senders);
  return sequence;
}

void Ring::free(std::uint32_t slot) noexcept {
  words_[slot].store(0, std::memory_order_release);
  notify(header_.for_senders);
  if (header_.closed.load() != 0) notify(header_.for_receivers);
}

void Ring::requeue(std::uint32_t slot) noexcept {
  words_[slot].store(redelivery(slot), std::memory_order_release);
  notify(header_.for_receivers);
  if (queue_.drops_oldest) notify(header_.for_senders);
}

std::uint64_t Ring::redelivery(std::uint32_t slot) const noexcept {
  return make_word(SlotState::kReady, sequences_[slot].load()) | kRedelivered;
}

void Ring::close() noexcept {
  header_.closed.store(1);
  notify(header_.for_senders);
  notify(header_.for_receivers);
}

std::optional<RecordIndex> Ring::pin(std::uint32_t slot) noexcept {
  try {
    const RecordIndex record = claim_record(segment_, liveness_.self(), slot * fields_, 1);
    if (lock_of(slot).confirm_read(record)) return record;
    release_record(segment_, record);
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void Ring::unpin(RecordIndex pin) noexcept {
  release_record(segment_, pin);
  notify(header_.for_senders);
}

bool Ring::is_pinned(std::uint32_t slot) const noexcept {
  return cells_of(slot)[0].reader_groups.load() != 0 && lock_of(slot).is_held_against(Mode::kWrite);
}

bool Ring::is_needed(std::uint32_t slot) const noexcept {
  if (header_.closed.load() != 0) return false;
  for (std::uint32_t other = 0; other < queue_.slots; ++other) {
    if (state_of(words_[other].load()) == SlotState::kFree && !is_pinned(other)) return false;
  }
  if (state_of(words_[slot].load()) == SlotState::kFree) return true;
  const Candidate oldest = queue_.drops_oldest ? oldest_ready() : Candidate();
  return oldest && oldest.slot == slot;
}

bool Ring::is_busy() const noexcept {
  return !queue_.drops_oldest && std::any_of(words_, words_ + queue_.slots, [](const auto& word) {
    const SlotState state = state_of(word.load());
    return state == SlotState::kFilling || state == SlotState::kReady;
  });
}

Ring::Census Ring::census() noexcept {
  reap();
  std::array<std::uint32_t, kStateMask + 1> counts{};
  std::uint32_t pinned = 0;
  for (std::uint32_t slot = 0; slot < queue_.slots; ++slot) {
    const std::uint64_t word = words_[slot].load();
    ++counts[word & kStateMask];
    if (state_of(word) == SlotState::kFree && is_pinned(slot)) ++pinned;
  }
  return {counts[1], counts[2], counts[3], pinned};
}

// The lowest free slot, which is the likeliest to be in the cache.
Ring::Claim Ring::try_empty(SessionId self) noexcept {
  if (header_.closed.load() != 0) return {Outcome::kClosed};
  for (std::uint32_t slot = 0; slot < queue_.slots; ++slot) {
    std::uint64_t word = words_[slot].load(kRelaxed);
    if (state_of(word) != SlotState::kFree || is_pinned(slot) ||
        !words_[slot].compare_exchange_strong(word, make_word(SlotState::kFilling, self)))
      continue;
    // Either we see the close, or the receivers see this slot and wait for it.
    const bool is_closed = header_.closed.load() != 0;
    // Since our first look, the slot may have carried a whole message, and been pinned.
    if (!is_closed && !is_pinned(slot)) return {Outcome::kTaken, false, slot};
    free(slot);
    if (is_closed) return {Outcome::kClosed};
  }
  return queue_.drops_oldest ? drop_oldest(self) : Claim();
}

[[gnu::noinline]] Ring::Claim Ring::drop_oldest(SessionId self) noexcept {
  reap_if_due();  // Or a sender that never waits would never get back the slots of the dead.
  while (Candidate oldest = oldest_ready()) {
    if (is_pinned(oldest.slot)) return {};
    if (!words_[oldest.slot].compare_exchange_strong(oldest.word,
                                                     make_word(SlotState::kFilling, self)))
      continue;
    if (is_pinned(oldest.slot)) {  // A receiver has taken it, kept a view and given it back.
      words_[oldest.slot].store(oldest.word);
      notify(header_.for_receivers);
      return {};
    }
    header_.dropped.fetch_add(1);
    return {Outcome::kTaken, false, oldest.slot};
  }
  return {};
}

Ring::Claim Ring::try_oldest(SessionId self) noexcept {
  while (Candidate oldest = oldest_ready()) {
    // The word has the sequence number, so the slot cannot have been used again meanwhile.
    if (words_[oldest.slot].compare_exchange_strong(oldest.word, make_word(SlotState::kHeld, self)))
      return {Outcome::kTaken, (oldest.word & kRedelivered) != 0, oldest.slot,
              value_of(oldest.word)};
  }
  return {header_.closed.load() != 0 && is_drained(self) ? Outcome::kClosed : Outcome::kNothing};
}

// A sender's earlier message may arrive in a slot that we have just passed. But it is there before
// any later number is drawn, so one more look at the slots before the candidate finds it.
Ring::Candidate Ring::oldest_ready() const noexcept {
  Candidate best;
  const auto look = [&best, words = words_](std::uint32_t end) {
    for (std::uint32_t slot = 0; slot < end; ++slot) {
      const std::uint64_t word = words[slot].load();
      if (state_of(word) == SlotState::kReady && word < best.word) best = {slot, word};
    }
  };
  look(queue_.slots);
  look(best.slot);
  return best;
}

// A process that holds a message itself does not wait for the others', or two could wait for each
// other.
bool Ring::is_drained(SessionId self) const noexcept {
  bool we_hold = false;
  bool others_hold = false;
  for (std::uint32_t slot = 0; slot < queue_.slots; ++slot) {
    const std::uint64_t word = words_[slot].load();
    if (state_of(word) == SlotState::kFilling || state_of(word) == SlotState::kReady) return false;
    if (state_of(word) == SlotState::kHeld) (value_of(word) == self ? we_hold : others_hold) = true;
  }
  return we_hold || !others_hold;
}

template <auto kAttempt>
[[gnu::noinline, gnu::flatten]] Ring::Claim Ring::wait(std::atomic<std::uint32_t>& signal,
                                                       SessionId self, Timeout timeout) noexcept {
  const auto attempt = [this, self] { return (this->*kAttempt)(self); };
  const Deadline deadline(timeout);
  if (!deadline.should_give_up()) {
    const int short_spins = short_spins_.load(kRelaxed);
    if (short_spins > 0) short_spins_.store(short_spins - 1, kRelaxed);
    for (int left = short_spins > 0 ? kShortSpin : kLongSpin; left > 0; --left) {
      if (const Claim claim = attempt()) return claim;
      // Twice, since a look between a sender's claim and its commit takes the cache line from it.
      cpu_relax();
      cpu_relax();
    }
    if (short_spins == 0) short_spins_.store(kShortSpinsAfterWaste, kRelaxed);
    for (const Deadline yielding(deadline.remaining(kYieldTime)); !yielding.expired();
         sched_yield()) {
      if (const Claim claim = attempt()) return claim;
    }
  }
  // Nobody wakes us for a death, so we look, ever more seldom.
  bool was_woken = false;
  for (std::chrono::nanoseconds longest = kProbeInterval;;
       longest = std::min<std::chrono::nanoseconds>(2 * longest, kInterruptInterval)) {
    // Without a last attempt, since the caller would throw its message away.
    if (is_interrupted()) return {};
    const bool last = deadline.expired();
    if (const Claim claim = attempt()) return claim;
    last ? reap() : reap_if_due();
    if (last) return attempt();
    if (was_woken) std::this_thread::sleep_for(deadline.remaining(kLosersNap));
    const std::uint32_t armed = arm(signal);
    if (const Claim claim = attempt()) return claim;
    futex_wait(signal, armed, deadline.remaining(longest));
    was_woken = signal.load(kRelaxed) != armed;
  }
}

void Ring::reap_if_due() noexcept {
  const std::int64_t now = coarse_nanoseconds();
  if (now < next_reap_.load(kRelaxed)) [[likely]]
    return;
  next_reap_.store(now + std::chrono::nanoseconds(kProbeInterval).count(), kRelaxed);
  reap();
}

[[gnu::noinline]] void Ring::reap() noexcept {
  SessionId living = 0;  // Saves asking about one process for each of its slots.
  for (std::uint32_t slot = 0; slot < queue_.slots; ++slot) {
    if (is_pinned(slot)) lock_of(slot).reap_dead(Mode::kWrite);
    std::uint64_t word = words_[slot].load();
    const SlotState state = state_of(word);
    if (state != SlotState::kFilling && state != SlotState::kHeld) continue;
    if ((living != 0 && value_of(word) == living) || liveness_.is_alive(value_of(word))) {
      living = value_of(word);
      continue;
    }
    // The number is read after the proof of death, since the owner may have moved on to another
    // message in this slot before it died. A dead session takes nothing again, so a slower
    // recoverer fails here.
    const std::uint64_t restored = state == SlotState::kHeld ? redelivery(slot) : 0;
    if (!words_[slot].compare_exchange_strong(word, restored)) continue;
    notify(header_.for_senders);
    notify(header_.for_receivers);
    liveness_.count_recovery();
  }
}

}  // namespace tensord::shm
