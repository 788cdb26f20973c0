// The part of SegmentTable that only reports: how much is where, and which processes hold it.
#include <algorithm>

#include "core/fail.h"
#include "os/file_lock.h"
#include "server/memory/reuse_marks.h"
#include "server/memory/segment_table.h"

namespace tensord::server {
namespace {

using Mapper = SegmentTable::Mapper;

// The processes that the descriptions of a segment's file were handed to.
std::vector<Mapper> mappers_of(int fd) {
  const std::vector<std::uint32_t> seen = shm::locked_numbers(fd, shm::kPeerPidBytes);
  std::vector<Mapper> mappers;
  for (const std::uint32_t pid : seen) {
    if (pid != 0) mappers.push_back({pid});
  }
  if (!seen.empty() && seen[0] == 0) {
    for (const std::uint32_t pid : shm::locked_numbers(fd, shm::kOwnPidBytes)) {
      if (!std::ranges::binary_search(seen, pid)) mappers.push_back({pid, true});
    }
  }
  // The release's daemon noted no pids.
  if (mappers.empty() && is_byte_locked(fd, shm::kInUseByte)) mappers.emplace_back();
  return mappers;
}

bool is_in_call(const Keepers& keepers) {
  return keepers.names == 0 && keepers.leases > keepers.pins;
}

}  // namespace

Usage SegmentTable::usage() {
  const MutexLock lock(mutex_);
  Usage usage{.segment_count = rows_.size()};
  for (auto& [id, row] : rows_) {
    is_removed(row);
    add_usage(row, usage);
  }
  return usage;
}

void SegmentTable::add_usage(const Row& row, Usage& usage) const {
  const SegmentRecord& record = row.record;
  const bool is_named_slab = record.kind == SegmentKind::kNamedSlab;
  std::uint64_t stranded = row.sparse ? row.sparse->stranded_bytes() : 0;
  if (!row.sparse && is_named_slab && !record.gpu && row.keepers.names != 0)
    stranded = row.carved.bytes - std::min(row.carved.bytes, row.named_bytes);
  stranded = std::min(stranded, row.bytes);
  usage.used_bytes += row.bytes;
  usage.stranded_bytes += stranded;

  const auto add = [&](std::uint64_t& sum, std::uint64_t bytes, bool counts) {
    sum += counts ? bytes : 0;
  };
  const bool has_names = row.keepers.names != 0;
  if (!has_names) {
    usage.unnamed_bytes += row.bytes - stranded;
    add(usage.deleted_bytes, row.bytes - stranded,
        is_named_slab || holding_of(row, {}).state == Held::kDeleted);
    add(usage.pinned_bytes, row.bytes, !row.sparse && row.keepers.pins != 0);
  }
  if (!row.has_unnamed_pieces()) return;
  for (const auto& [index, piece] : row.sparse->pieces()) {
    if (piece.keepers.names != 0 || row.sparse->is_stranded(index)) continue;
    const std::uint64_t bytes = round_up(piece.bytes, kStorageAlignment);
    add(usage.unnamed_bytes, bytes, has_names);
    add(usage.deleted_bytes, bytes, has_names && !piece.keepers.name.empty());
    add(usage.pinned_bytes, bytes, piece.keepers.pins != 0);
  }
}

SegmentTable::Holding SegmentTable::holding_of(const Lease& lease) {
  const MutexLock lock(mutex_);
  return holding_of(*lease.row_, lease.piece_);
}

SegmentTable::Holding SegmentTable::holding_of(const Row& row,
                                               std::optional<std::uint32_t> piece) const {
  const shm::SegmentId id = row.record.header.id;
  const auto of = [&](const Keepers& keepers, std::uint64_t bytes) {
    // An earlier daemon has left only a mark of a deletion.
    const bool had_name =
        !keepers.name.empty() || (row.is_adopted && !piece && files_.is_retired(id));
    const Held state = keepers.names != 0 ? Held::kNamed
                       : had_name         ? Held::kDeleted
                                          : Held::kUnnamed;
    return Holding{keepers.name, state, bytes, {id, piece.value_or(shm::kMaxLocks)}};
  };
  if (piece) {
    const SparseSlab::Piece& found = row.sparse->pieces().at(*piece);
    return of(found.keepers, found.bytes);
  }
  if (row.record.is_table()) return of(row.keepers, row.bytes);
  if (!row.record.is_slab())
    return of(row.keepers, row.record.data_bytes() + shm::log_bytes(row.record.header));
  return {"", Held::kSlabs, row.sparse ? row.bytes : row.record.data_bytes(), {id, shm::kMaxLocks}};
}

std::vector<std::pair<Mapper, SegmentTable::Holding>> SegmentTable::mappers(bool with_named) {
  std::vector<std::pair<Mapper, Holding>> found;
  const MutexLock lock(mutex_);
  for (const auto& [id, row] : rows_) {
    if (!with_named && row.keepers.names != 0 && !row.has_unnamed_pieces()) continue;
    try {
      add_mappers(row, found);
    } catch (const Error&) {  // A damaged file says nothing.
    }
  }
  if (!with_named)
    std::erase_if(found, [](const auto& each) { return each.second.state == Held::kNamed; });
  return found;
}

void SegmentTable::add_mappers(const Row& row, std::vector<std::pair<Mapper, Holding>>& out) const {
  const Mapper call{.is_call = true};
  const Fd fd = files_.open_existing(row.record.header.id);
  if (is_idle(fd.get(), row.record.header)) return;
  std::vector<Mapper> whole = mappers_of(fd.get());
  if (row.sparse) {
    const SlabHolds holds = read_holds(fd.get(), row.record.header);
    const std::vector<Mapper> mappers = whole;
    for (const auto& [pid, held] : holds.by_pid) {
      const bool is_local = std::ranges::count(mappers, Mapper{pid}) != 0;
      const Mapper mapper{pid, !is_local && std::ranges::count(mappers, Mapper{pid, true}) != 0};
      std::size_t known = 0;
      for (const auto& [index, piece] : row.sparse->pieces()) {
        if (!held[index]) continue;
        out.emplace_back(mapper, holding_of(row, index));
        ++known;
      }
      if (known == held.count() && !(holds.is_held_whole && mappers.size() == 1))
        std::erase(whole, mapper);
    }
    if (!holds.is_held_whole && !row.sparse->has_unknown()) whole.clear();
    for (const auto& [index, piece] : row.sparse->pieces()) {
      if (is_in_call(piece.keepers)) out.emplace_back(call, holding_of(row, index));
    }
  } else if (is_in_call(row.keepers)) {
    whole.push_back(call);
  }
  for (const Mapper& mapper : whole) out.emplace_back(mapper, holding_of(row, {}));
}

}  // namespace tensord::server
