#include "shm/channel/senders.h"

#include <algorithm>

namespace tensord::shm {
namespace {

constexpr std::uint64_t kSenderRange = ReadRange{.first = 1, .count = 0}.pack();

std::span<ReaderRecord> records_for_senders(const Segment& segment) noexcept {
  return segment.readers().first(kMaxCountedSenders);
}

// 0 if the record is not a sender's.
SessionId sender_in(const ReaderRecord& record) noexcept {
  return record.range.load() == kSenderRange ? record.owner.load() : 0;
}

}  // namespace

void note_sender(const Segment& segment, SessionId self) noexcept {
  const std::span records = records_for_senders(segment);
  if (std::ranges::find(records, self, sender_in) != records.end()) return;
  for (const bool replaces_the_dead : {false, true}) {
    for (ReaderRecord& record : records) {
      SessionId owner = record.owner.load();
      if (owner != 0 && (!replaces_the_dead || segment.liveness().is_alive(owner))) continue;
      if (record.owner.compare_exchange_strong(owner, self))
        return record.range.store(kSenderRange);
    }
  }
}

Senders count_senders(const Segment& segment) noexcept {
  // Two threads of a process may each have taken a record.
  std::array<SessionId, kMaxCountedSenders> sessions{};
  std::ranges::transform(records_for_senders(segment), sessions.begin(), sender_in);
  std::ranges::sort(sessions);
  Senders senders;
  for (SessionId last = 0; const SessionId session : sessions) {
    if (session == std::exchange(last, session)) continue;
    if (segment.liveness().is_alive(session)) {
      ++senders.living;
    } else {
      senders.one_dead = session;
    }
  }
  return senders;
}

}  // namespace tensord::shm
