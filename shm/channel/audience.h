// The subscribers of a broadcast channel, and which of them still need each slot.
//
// A subscriber has a *seat*: a word that names its session. A slot has two masks with a bit for
// each seat. The sender sets `unread` for everyone who listens, just before the message becomes
// ready. A subscriber sets its bit of `reading` while it has the message, and clears both when it
// is done. The slot stays ready throughout, and a sender may take it again once no bit is left.
//
// A bit counts only while its seat is taken. So one CAS frees a dead subscriber's seat and all of
// its slots, and the seat's next owner clears what is left.
//
// tests/shm/models/broadcast.pml is a model of this file, subscriber.h and their part of ring.h.
#pragma once

#include <optional>

#include "shm/channel/ring_format.h"
#include "shm/liveness.h"

namespace tensord::shm {

// A view of a segment that outlives it. Thread-safe.
class Audience {
 public:
  using Seat = std::uint32_t;

  Audience(std::byte* area, Liveness& liveness) noexcept;

  // Nothing if all seats belong to the living.
  std::optional<Seat> join(SessionId self) const noexcept;
  // No message is owed to the seat from now on, but those that it is reading stay.
  void stop_listening(Seat seat) const noexcept { seats_[seat].fetch_and(~kListening); }
  void leave(Seat seat) const noexcept { seats_[seat].store(0); }
  bool is_listening(Seat seat) const noexcept { return (seats_[seat].load() & kListening) != 0; }

  SlotReaders& readers_of(std::uint32_t slot) const noexcept { return readers_[slot]; }

  // For a sender that has drawn the message's number.
  void address(std::uint32_t slot) const noexcept { readers_[slot].unread.store(listeners()); }

  bool is_unread(std::uint32_t slot) const noexcept;
  bool is_being_read(std::uint32_t slot) const noexcept;

  // Frees the seats of the dead, and returns whether there were any.
  bool reap() const noexcept;

  // A bit for each seat that listens.
  std::uint64_t listeners() const noexcept;

  // For people: a session that has yet to finish with the slot, or 0.
  SessionId one_reader_of(std::uint32_t slot) const noexcept;

 private:
  // The first session among those seats whose word has any of those bits, or 0.
  SessionId first_of(std::uint64_t seats, std::uint64_t bits) const noexcept;

  std::atomic<std::uint64_t>* seats_;
  SlotReaders* readers_;
  Liveness& liveness_;
};

}  // namespace tensord::shm
