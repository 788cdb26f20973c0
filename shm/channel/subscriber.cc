#include "shm/channel/subscriber.h"

#include "core/fail.h"

// Atomics are sequentially consistent.

namespace tensord::shm {
namespace {

Audience::Seat take_seat(const Ring& ring) {
  if (const auto seat = ring.audience()->join(ring.liveness().self())) return *seat;
  fail(ErrorCode::kOutOfMemory, "it has ", kMaxSubscribers,
       " subscribers, which is the limit; close one, or relay through a second channel");
}

}  // namespace

Subscriber::Subscriber(Ring& ring)
    : ring_(ring),
      audience_(*ring.audience()),
      seat_(take_seat(ring)),
      bit_(std::uint64_t{1} << seat_),
      // A sender draws its number and then looks at the seats, so from this one on it sees ours.
      start_(ring.header().next_sequence.load()),
      receipts_(ring.queue().slots),
      end_(start_) {
  for (std::uint32_t slot = 0; slot < ring.queue().slots; ++slot) {
    audience_.readers_of(slot).reading.fetch_and(~bit_);
    const std::uint64_t word = ring.word(slot);
    if (state_of(word) == SlotState::kReady && value_of(word) < start_ && try_hold({slot, word}))
      release(slot);
  }
  ring_.wake(Ring::Side::kSenders);
}

Subscriber::~Subscriber() {
  if (is_inherited()) return;
  audience_.leave(seat_);
  ring_.wake(Ring::Side::kSenders);
}

void Subscriber::stop() noexcept {
  audience_.stop_listening(seat_);
  ring_.wake(Ring::Side::kSenders);
  ring_.wake(Ring::Side::kReceivers);
}

Ring::Claim Subscriber::try_take() noexcept {
  if (has_stopped()) return {Ring::Outcome::kClosed};
  while (const Ring::Candidate candidate = oldest()) {
    const std::lock_guard lock(mutex_);
    if (!try_hold(candidate)) continue;
    const std::uint64_t sequence = value_of(candidate.word);
    if (sequence < start_) {  // Its sender was committing it while we joined.
      release(candidate.slot);
      continue;
    }
    Receipt& receipt = receipts_[candidate.slot];
    const bool is_again = receipt.sequence == sequence;
    receipt = {sequence, count_missed(sequence), is_again ? receipt.deliveries + 1 : 1};
    return {Ring::Outcome::kTaken, is_again, candidate.slot, sequence};
  }
  return {has_ended() ? Ring::Outcome::kClosed : Ring::Outcome::kNothing};
}

// A sender takes the word and then looks at `reading`. So either it sees us, or we see it.
bool Subscriber::try_hold(Ring::Candidate candidate) noexcept {
  SlotReaders& readers = audience_.readers_of(candidate.slot);
  if ((readers.reading.fetch_or(bit_) & bit_) != 0) return false;  // Another thread has it.
  if (ring_.word(candidate.slot) == candidate.word && (readers.unread.load() & bit_) != 0)
    return true;
  let_go(candidate.slot);
  return false;
}

void Subscriber::release(std::uint32_t slot) noexcept {
  audience_.readers_of(slot).unread.fetch_and(~bit_);
  audience_.readers_of(slot).reading.fetch_and(~bit_);
  ring_.wake(Ring::Side::kSenders);
}

void Subscriber::requeue(std::uint32_t slot) noexcept {
  const std::lock_guard lock(mutex_);
  accounted_ -= 1 + receipts_[slot].missed;
  let_go(slot);
}

void Subscriber::let_go(std::uint32_t slot) noexcept {
  audience_.readers_of(slot).reading.fetch_and(~bit_);
  ring_.wake(Ring::Side::kSenders);
  ring_.wake(Ring::Side::kReceivers);
}

// For a ready slot. In the opposite order to release(), so that what it has let go of is not found.
bool Subscriber::is_waiting(std::uint32_t slot) const noexcept {
  const SlotReaders& readers = audience_.readers_of(slot);
  return (readers.reading.load() & bit_) == 0 && (readers.unread.load() & bit_) != 0;
}

Ring::Candidate Subscriber::oldest() const noexcept {
  return ring_.oldest_ready([this](std::uint32_t slot) { return is_waiting(slot); });
}

bool Subscriber::has_ended() const noexcept {
  if (has_stopped()) return true;
  if (ring_.header().closed.load() == 0) return false;
  for (std::uint32_t slot = 0; slot < ring_.queue().slots; ++slot) {
    const SlotState state = state_of(ring_.word(slot));
    if (state == SlotState::kFilling || (state == SlotState::kReady && is_waiting(slot)))
      return false;
  }
  return true;
}

// A number that we have passed is lost, unless its message is still on its way: with several
// senders, a later one can overtake it.
std::uint64_t Subscriber::count_missed(std::uint64_t sequence) noexcept {
  end_ = std::max(end_, sequence + 1);
  std::uint64_t missed = end_ - start_ - ++accounted_;
  if (!ring_.queue().drops_oldest) return 0;
  for (std::uint32_t slot = 0; slot < ring_.queue().slots && missed > 0; ++slot) {
    const std::uint64_t word = ring_.word(slot);
    const bool is_coming = state_of(word) == SlotState::kReady
                               ? value_of(word) < end_ && is_waiting(slot)
                               : (word & kCommitting) != 0 && ring_.least_number(slot) < end_;
    if (is_coming) --missed;
  }
  accounted_ += missed;
  return missed;
}

}  // namespace tensord::shm
