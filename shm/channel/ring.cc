#include "shm/channel/ring.h"

#include <sched.h>

#include <algorithm>
#include <ctime>
#include <thread>

#include "core/fail.h"
#include "shm/channel/subscriber.h"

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
      rows_(array_in(segment, queue_, 2)) {
  if (queue_.is_broadcast)
    audience_.emplace(reinterpret_cast<std::byte*>(array_in(segment, queue_, 3)), liveness_);
}

[[gnu::flatten]] Ring::Claim Ring::claim_empty(Timeout timeout) {
  const SessionId self = liveness_.self();
  const Claim claim = try_empty(self);
  return claim ? claim
               : wait(
                     Side::kSenders, [this, self] { return try_empty(self); }, timeout);
}

[[gnu::flatten]] Ring::Claim Ring::claim_oldest(Timeout timeout) {
  const SessionId self = liveness_.self();
  reap_if_due(Side::kReceivers);  // Also here, since a busy channel may never make a receiver wait.
  const Claim claim = try_oldest(self);
  return claim ? claim
               : wait(
                     Side::kReceivers, [this, self] { return try_oldest(self); }, timeout);
}

Ring::Claim Ring::claim_for(Subscriber& subscriber, Timeout timeout) noexcept {
  const Claim claim = subscriber.try_take();
  return claim ? claim
               : wait(
                     Side::kReceivers, [&] { return subscriber.try_take(); }, timeout);
}

Ring::Claim Ring::poll_empty() {
  reap_if_due(Side::kSenders);
  return try_empty(liveness_.self());
}

Ring::Claim Ring::poll_oldest() {
  reap_if_due(Side::kReceivers);
  return try_oldest(liveness_.self());
}

Ring::Claim Ring::poll_for(Subscriber& subscriber) noexcept {
  reap_if_due(Side::kReceivers);
  return subscriber.try_take();
}

void Ring::sleep_until(Side side, const std::function<bool()>& condition) noexcept {
  const auto attempt = [&] { return Claim{condition() ? Outcome::kTaken : Outcome::kNothing}; };
  sleep(side, attempt, Deadline(kForever));
}

// The receiver counts, after its CAS, so that recovery stays one step.
std::uint32_t Ring::count_redelivery(std::uint32_t slot) noexcept {
  std::atomic<std::uint16_t>& count = cells_of(slot)[0].redeliveries;
  if (count.load() < UINT16_MAX) ++count;
  return count.load() + 1U;
}

std::uint64_t Ring::publish(std::uint32_t slot, std::uint64_t rows) noexcept {
  // Death after this line skips a number.
  const std::uint64_t sequence =
      audience_ ? draw_for_audience(slot) : header_.next_sequence.fetch_add(1);
  sequences_[slot].store(sequence, kRelaxed);
  if (auto& count = cells_of(slot)[0].redeliveries; count.load(kRelaxed) != 0)
    count.store(0, kRelaxed);
  if (this->rows(slot) != rows) rows_[slot].store(~rows, kRelaxed);
  words_[slot].store(make_word(SlotState::kReady, sequence), std::memory_order_release);
  notify(header_.for_receivers);
  if (queue_.drops_oldest || audience_) notify(header_.for_senders);  // It may be for nobody.
  return sequence;
}

[[gnu::noinline]] std::uint64_t Ring::draw_for_audience(std::uint32_t slot) noexcept {
  sequences_[slot].store(header_.next_sequence.load(), kRelaxed);
  words_[slot].fetch_or(kCommitting);
  const std::uint64_t sequence = header_.next_sequence.fetch_add(1);
  audience_->address(slot);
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

bool Ring::is_being_read(std::uint32_t slot) const noexcept {
  return audience_ && audience_->is_being_read(slot);
}

// Whether someone may be looking at its bytes, though its word names nobody.
bool Ring::is_shown(std::uint32_t slot) const noexcept {
  // In this order, since a subscriber pins before it stops reading.
  return is_being_read(slot) || is_pinned(slot);
}

// Whether it has no message that anyone is owed.
bool Ring::is_vacant(std::uint32_t slot, std::uint64_t word) const noexcept {
  return state_of(word) == SlotState::kFree ||
         (audience_ && state_of(word) == SlotState::kReady && !audience_->is_unread(slot));
}

bool Ring::has_empty() const noexcept {
  for (std::uint32_t slot = 0; slot < queue_.slots; ++slot) {
    if (is_vacant(slot, words_[slot].load()) && !is_shown(slot)) return true;
  }
  return false;
}

// One subscriber that has stopped with the oldest message must not hold up the others.
Ring::Candidate Ring::droppable() const noexcept {
  if (audience_) return oldest_ready([this](std::uint32_t slot) { return !is_shown(slot); });
  const Candidate oldest = oldest_ready();
  return oldest && !is_pinned(oldest.slot) ? oldest : Candidate();
}

bool Ring::is_needed(std::uint32_t slot) const noexcept {
  if (header_.closed.load() != 0 || is_being_read(slot) || has_empty()) return false;
  if (is_vacant(slot, words_[slot].load())) return true;
  if (!queue_.drops_oldest) return false;
  const Candidate oldest =
      oldest_ready([this](std::uint32_t each) { return !is_being_read(each); });
  return oldest && oldest.slot == slot;
}

bool Ring::is_busy() const noexcept {
  for (std::uint32_t slot = 0; slot < queue_.slots && !queue_.drops_oldest; ++slot) {
    const std::uint64_t word = words_[slot].load();
    if (state_of(word) != SlotState::kHeld && !is_vacant(slot, word)) return true;
  }
  return false;
}

bool Ring::has_news(Side side, SessionId self) const noexcept {
  const bool is_closed = header_.closed.load() != 0;
  if (side == Side::kReceivers) return oldest_ready() || (is_closed && is_drained(self));
  return is_closed || has_empty() || (queue_.drops_oldest && droppable());
}

Ring::Census Ring::census() noexcept {
  reap(Side::kSenders);
  Census census;
  for (std::uint32_t slot = 0; slot < queue_.slots; ++slot) {
    const std::uint64_t word = words_[slot].load();
    if (state_of(word) == SlotState::kFilling) {
      ++census.filling;
    } else if (state_of(word) == SlotState::kHeld || is_being_read(slot)) {
      ++census.held;
    } else if (!is_vacant(slot, word)) {
      ++census.ready;
    } else if (is_pinned(slot)) {
      ++census.pinned;
    }
  }
  return census;
}

// The lowest free slot, which is the likeliest to be in the cache.
Ring::Claim Ring::try_empty(SessionId self) noexcept {
  if (header_.closed.load() != 0) return {Outcome::kClosed};
  for (std::uint32_t slot = 0; slot < queue_.slots; ++slot) {
    std::uint64_t word = words_[slot].load();
    if (!is_vacant(slot, word) || is_shown(slot) ||
        !words_[slot].compare_exchange_strong(word, make_word(SlotState::kFilling, self)))
      continue;
    // Either we see the close, or the receivers see this slot and wait for it.
    const bool is_closed = header_.closed.load() != 0;
    // Since our first look, the slot may have carried a whole message, and been pinned.
    if (!is_closed && !is_shown(slot)) return {Outcome::kTaken, false, slot};
    free(slot);
    if (is_closed) return {Outcome::kClosed};
  }
  return queue_.drops_oldest ? drop_oldest(self) : Claim();
}

[[gnu::noinline]] Ring::Claim Ring::drop_oldest(SessionId self) noexcept {
  // Or a sender that never waits would never get back the slots of the dead.
  reap_if_due(Side::kSenders);
  while (Candidate oldest = droppable()) {
    if (!words_[oldest.slot].compare_exchange_strong(oldest.word,
                                                     make_word(SlotState::kFilling, self)))
      continue;
    if (audience_) {
      // Others may have passed over it by now, so it stays dropped even if one is reading it.
      if (audience_->is_unread(oldest.slot)) header_.dropped.fetch_add(1);
      if (!is_shown(oldest.slot)) return {Outcome::kTaken, false, oldest.slot};
      free(oldest.slot);
      continue;
    }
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

Ring::Candidate Ring::oldest_ready() const noexcept {
  return oldest_ready([](std::uint32_t /*slot*/) { return true; });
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

template <typename Attempt>
[[gnu::noinline, gnu::flatten]] Ring::Claim Ring::wait(Side side, const Attempt& attempt,
                                                       Timeout timeout) noexcept {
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
  return sleep(side, attempt, deadline);
}

// Nobody wakes us for a death, so we look, ever more seldom.
template <typename Attempt>
[[gnu::noinline]] Ring::Claim Ring::sleep(Side side, const Attempt& attempt,
                                          const Deadline& deadline) noexcept {
  std::atomic<std::uint32_t>& signal = signal_of(side);
  bool was_woken = false;
  for (std::chrono::nanoseconds longest = kProbeInterval;;
       longest = std::min<std::chrono::nanoseconds>(2 * longest, kInterruptInterval)) {
    // Without a last attempt, since the caller would throw its message away.
    if (is_interrupted()) return {};
    const bool last = deadline.expired();
    if (const Claim claim = attempt()) return claim;
    last ? reap(side) : reap_if_due(side);
    if (last) return attempt();
    if (was_woken) std::this_thread::sleep_for(deadline.remaining(kLosersNap));
    const std::uint32_t armed = arm(signal);
    if (const Claim claim = attempt()) return claim;
    futex_wait(signal, armed, deadline.remaining(longest));
    was_woken = signal.load(kRelaxed) != armed;
  }
}

void Ring::reap_if_due(Side side) noexcept {
  std::atomic<std::int64_t>& due = next_reap_[static_cast<std::size_t>(side)];
  const std::int64_t now = coarse_nanoseconds();
  if (now < due.load(kRelaxed)) [[likely]]
    return;
  due.store(now + std::chrono::nanoseconds(kProbeInterval).count(), kRelaxed);
  reap(side);
}

[[gnu::noinline]] void Ring::reap(Side side) noexcept {
  // A dead subscriber is in the way of senders alone.
  if (audience_ && side == Side::kSenders && audience_->reap()) notify(header_.for_senders);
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
