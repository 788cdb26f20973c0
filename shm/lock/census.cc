#include "shm/lock/census.h"

#include <algorithm>
#include <unordered_map>

#include "shm/lock/reader_record.h"

namespace tensord::shm {

Census take_census(std::span<const ReaderRecord> records, std::span<const LockCell> cells,
                   std::uint32_t first, const Liveness& liveness) {
  std::unordered_map<SessionId, bool> probed = {{0, false}};
  const auto is_alive = [&](SessionId session) {
    const auto [known, is_new] = probed.try_emplace(session);
    if (is_new) known->second = liveness.is_alive(session);
    return known->second;
  };
  Census census;
  std::size_t finished = 0;  // Runs before this one are not to be extended.
  const auto add = [&](SessionId session, bool is_writer, std::uint32_t index,
                       std::uint32_t since) {
    Census::Run* const last = census.runs.size() > finished ? &census.runs.back() : nullptr;
    if (last != nullptr && last->session == session && last->first + last->count == index) {
      ++last->count;
    } else {
      census.runs.push_back({session, is_writer, index, 1, seconds_since(since)});
    }
  };

  const auto end = static_cast<std::uint32_t>(first + cells.size());
  std::vector<bool> is_read(cells.size());
  for (RecordIndex record = 0; record < records.size(); ++record) {
    const SessionId reader = records[record].owner;
    if (!is_alive(reader)) continue;
    const ReadRange range = ReadRange::unpack(records[record].range);
    for (std::uint32_t index = std::max(first, range.first);
         index < std::min(end, range.first + range.count); ++index) {
      if (!covers(range, record, cells[index - first], index)) continue;
      is_read[index - first] = true;
      add(reader, false, index, range.since);
    }
    finished = census.runs.size();
  }
  for (std::uint32_t index = first; index < end; ++index) {
    const LockCell& cell = cells[index - first];
    const WriterWord word = cell.word();
    const bool has_writer = is_alive(word.owner());
    if (word.is_torn() || (word.is_writing() && !has_writer)) census.torn.push_back(index);
    // A pending writer that has found readers holds nothing.
    if (has_writer && (word.is_writing() || !is_read[index - first]))
      add(word.owner(), true, index, cell.since);
  }
  return census;
}

Census take_census(int fd, const Header& header, const Liveness& liveness) {
  std::vector<ReaderRecord> records(kReaderRecords);
  std::vector<LockCell> cells(header.lock_count);
  read_at(fd, std::as_writable_bytes(std::span(records)), kReadersOffset);
  read_at(fd, std::as_writable_bytes(std::span(cells)), kLocksOffset);
  Census census = take_census(records, cells, 0, liveness);
  // The next to look at an atomic segment will undo what a dead writer has left.
  if (header.undo_bytes != 0)
    std::erase_if(census.torn, [&](std::uint32_t index) { return !cells[index].word().is_torn(); });
  return census;
}

}  // namespace tensord::shm
