#include "shm/lock/census.h"

#include <algorithm>
#include <unordered_map>

#include "shm/lock/storage_lock.h"

namespace tensord::shm {

Census take_census(int fd, const Header& header, const Liveness& liveness) {
  std::vector<ReaderRecord> readers(kReaderRecords);
  std::vector<LockCell> slots(header.lock_count);
  read_at(fd, std::as_writable_bytes(std::span(readers)), kReadersOffset);
  read_at(fd, std::as_writable_bytes(std::span(slots)), kLocksOffset);
  std::unordered_map<SessionId, bool> probed = {{0, false}};
  const auto is_alive = [&](SessionId session) {
    const auto [known, is_new] = probed.try_emplace(session);
    if (is_new) known->second = liveness.is_alive(session);
    return known->second;
  };

  Census census;
  for (const ReaderRecord& record : readers) {
    const ReadRange range = ReadRange::unpack(record.range);
    if (range.count > 0 && is_alive(record.owner))
      census.runs.push_back(
          {record.owner, false, range.first, range.count, seconds_since(range.since)});
  }
  const std::vector<Census::Run> reads = census.runs;
  for (std::uint32_t index = 0; index < slots.size(); ++index) {
    const std::uint64_t word = slots[index].writer;
    const SessionId owner = word >> kOwnerShift;
    const bool is_writing = (word & kWriting) != 0;
    if ((word & kTorn) != 0 || (is_writing && !is_alive(owner))) census.torn.push_back(index);
    // A pending writer that still waits for readers holds nothing yet.
    const auto is_read = [index](const Census::Run& run) { return index - run.first < run.count; };
    if (!is_alive(owner) || (!is_writing && std::any_of(reads.begin(), reads.end(), is_read)))
      continue;
    Census::Run* const last = census.runs.size() > reads.size() ? &census.runs.back() : nullptr;
    if (last != nullptr && last->session == owner && last->first + last->count == index) {
      ++last->count;
    } else {
      census.runs.push_back({owner, true, index, 1, seconds_since(slots[index].since)});
    }
  }
  return census;
}

}  // namespace tensord::shm
