#include "shm/channel/audience.h"

#include <bit>

namespace tensord::shm {

Audience::Audience(std::byte* area, Liveness& liveness) noexcept
    : seats_(reinterpret_cast<std::atomic<std::uint64_t>*>(area)),
      readers_(reinterpret_cast<SlotReaders*>(seats_ + kMaxSubscribers)),
      liveness_(liveness) {}

std::optional<Audience::Seat> Audience::join(SessionId self) const noexcept {
  do {
    for (Seat seat = 0; seat < kMaxSubscribers; ++seat) {
      std::uint64_t empty = 0;
      if (seats_[seat].compare_exchange_strong(empty, self << kOwnerShift | kListening))
        return seat;
    }
  } while (reap());
  return std::nullopt;
}

bool Audience::is_unread(std::uint32_t slot) const noexcept {
  return first_of(readers_[slot].unread.load(), kListening) != 0;
}

bool Audience::is_being_read(std::uint32_t slot) const noexcept {
  return first_of(readers_[slot].reading.load(), UINT64_MAX) != 0;
}

SessionId Audience::one_reader_of(std::uint32_t slot) const noexcept {
  const SessionId reader = first_of(readers_[slot].reading.load(), UINT64_MAX);
  return reader != 0 ? reader : first_of(readers_[slot].unread.load(), kListening);
}

bool Audience::reap() const noexcept {
  bool has_reaped = false;
  for (Seat seat = 0; seat < kMaxSubscribers; ++seat) {
    std::uint64_t word = seats_[seat].load();
    if (word == 0 || liveness_.is_alive(value_of(word))) continue;
    // A dead session takes no seat again, so a slower recoverer fails here.
    if (seats_[seat].compare_exchange_strong(word, 0)) liveness_.count_recovery();
    has_reaped = true;
  }
  return has_reaped;
}

std::uint64_t Audience::listeners() const noexcept {
  std::uint64_t mask = 0;
  for (Seat seat = 0; seat < kMaxSubscribers; ++seat)
    mask |= (seats_[seat].load() & kListening) << seat;
  return mask;
}

SessionId Audience::first_of(std::uint64_t seats, std::uint64_t bits) const noexcept {
  for (; seats != 0; seats &= seats - 1) {
    const std::uint64_t word = seats_[std::countr_zero(seats)].load();
    if ((word & bits) != 0) return value_of(word);
  }
  return 0;
}

}  // namespace tensord::shm
