// Which processes have sent to a channel. Each leaves a reader record that covers no lock, and
// never frees it, so the record says who it was until a later sender needs the place.
#pragma once

#include "shm/segment.h"

namespace tensord::shm {

// The other records are for pins. Senders beyond this many are not counted.
inline constexpr std::uint32_t kMaxCountedSenders = kReaderRecords / 2;

struct Senders {
  std::uint32_t living = 0;
  SessionId one_dead = 0;  // 0 if none is known.
};

void note_sender(const Segment& segment, SessionId self) noexcept;
Senders count_senders(const Segment& segment) noexcept;

}  // namespace tensord::shm
