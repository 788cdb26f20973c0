#include "shm/undo/undo_log.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>

#include "core/fail.h"
#include "ops/transfer.h"
#include "os/crash_point.h"

// The lock orders one owner's accesses before the next one's, so the atomics here are relaxed.
// Death stops a thread between two instructions, and all its earlier stores land. So the order that
// recovery needs is only the compiler's.

namespace tensord::shm {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

static_assert(kBlockBytes == ops::kSummedBytes);

void store_in_order(std::atomic<std::uint64_t>& word, std::uint64_t value) noexcept {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  word.store(value, kRelaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

std::uint64_t packed(const UndoLog::Piece& piece) noexcept {
  return piece.first << LogRecord::kCountBits | piece.count;
}

// In the marks of their page.
std::uint64_t bits_for(std::uint64_t first, std::uint64_t count) noexcept {
  return UINT64_MAX >> (kBlocksPerPage - count) << first % kBlocksPerPage;
}

// Enough if its slices have no gaps.
std::size_t likely_records(const ops::Footprint& footprint) noexcept {
  const std::size_t bytes = footprint.positions.size() * ops::bytes_in(footprint.view);
  return footprint.positions.size() + bytes / (kBlocksPerPage * kBlockBytes) + 1;
}

}  // namespace

void UndoLog::begin(SessionId self) const noexcept {
  static constinit std::atomic<std::uint64_t> transactions{0};
  const std::uint64_t stamp = hash_pair(self, transactions.fetch_add(1, kRelaxed));
  head_.stamp.store(stamp, kRelaxed);
  head_.record_count.store(0, kRelaxed);
  head_.block_count.store(0, kRelaxed);
  store_in_order(records_[0].seal, end_seal(stamp, 0));
}

std::vector<UndoLog::Piece> UndoLog::reserve(std::span<const ops::Footprint> footprints) const {
  std::vector<Piece> pieces;
  try {
    for (std::size_t run = 0; const ops::Footprint& footprint : footprints) {
      const std::span<const std::int64_t> positions = footprint.positions;
      if (pieces.empty())
        pieces.reserve(std::min(likely_records(footprint), layout_.most_records()));
      const auto mark_run = [&](std::span<std::byte> bytes) {
        constexpr std::size_t kAhead = 32;  // Usually there is one run for each position.
        if (run + kAhead < positions.size()) {
          const std::int64_t next = positions[run + kAhead] * footprint.byte_stride;
          __builtin_prefetch(&marks_[block_at(footprint.view.data + next) / kBlocksPerPage]);
        }
        mark(block_at(bytes.data()), block_at(&bytes.back()) + 1, run++, pieces);
      };
      ops::for_each_run(footprint, kBlockBytes - 1, std::cref(mark_run));
    }
    if (layout_.has_room_for_all() && !pieces.empty() &&
        head_.record_count.load(kRelaxed) + pieces.size() > layout_.most_separate_records()) {
      unmark(std::exchange(pieces, {}));
      mark(0, layout_.data_blocks, kNoRun, pieces);
    }
    publish(pieces);
  } catch (...) {
    unmark(pieces);
    throw;
  }
  return pieces;
}

// Appends those of the blocks that had no mark. It stops at more pieces than the log can hold.
void UndoLog::mark(std::uint64_t first, std::uint64_t end, std::size_t run,
                   std::vector<Piece>& pieces) const {
  const std::uint64_t stamp = head_.stamp.load(kRelaxed);
  while (first < end && pieces.size() <= layout_.most_records()) {
    const std::uint64_t page = first / kBlocksPerPage;
    const std::uint64_t stop = std::min(end, (page + 1) * kBlocksPerPage);
    PageMarks& marks = marks_[page];
    if (marks.stamp != stamp) marks = {stamp, 0};
    for (std::uint64_t missing = bits_for(first, stop - first) & ~marks.bits; missing != 0;) {
      const auto lead = static_cast<std::uint64_t>(std::countr_zero(missing));
      const auto count = static_cast<std::uint64_t>(std::countr_one(missing >> lead));
      pieces.push_back({page * kBlocksPerPage + lead, count, 0, 0, run});
      marks.bits |= bits_for(lead, count);
      missing &= ~bits_for(lead, count);
    }
    first = stop;
  }
}

void UndoLog::unmark(std::span<const Piece> pieces) const noexcept {
  for (const Piece& piece : pieces)
    marks_[piece.first / kBlocksPerPage].bits &= ~bits_for(piece.first, piece.count);
}

// Gives the pieces their places and their records, if there is room.
void UndoLog::publish(std::span<Piece> pieces) const {
  if (pieces.empty()) return;
  const std::uint64_t first_record = head_.record_count.load(kRelaxed);
  const std::uint64_t used = head_.block_count.load(kRelaxed);
  std::uint64_t record = first_record;
  std::uint64_t position = used;
  for (Piece& piece : pieces) {
    piece.record = record++;
    piece.position = std::exchange(position, position + piece.count);
  }
  if (used <= layout_.room && position > layout_.room && !layout_.has_room_for_all()) {
    fail(ErrorCode::kOutOfMemory, "the write needs ",
         pieces.size() > layout_.most_records() ? "at least " : "",
         format_bytes((position - used) * kBlockBytes), " of undo log but ",
         format_bytes((layout_.room - used) * kBlockBytes), " of ",
         format_bytes(layout_.room * kBlockBytes),
         " is free; write less at a time, or create it with more undo_bytes");
  }
  const std::uint64_t stamp = head_.stamp.load(kRelaxed);
  if (std::max(used, position) > layout_.room ||
      std::max(first_record, record) > layout_.most_records() ||
      records_[first_record].seal.load(kRelaxed) != end_seal(stamp, first_record))
    fail(ErrorCode::kUnavailable, "the undo log is damaged: something has overwritten it");
  append(pieces);
}

// The last store is the one that replaces the list's end.
void UndoLog::append(std::span<const Piece> pieces) const noexcept {
  const std::uint64_t stamp = head_.stamp.load(kRelaxed);
  const std::uint64_t end = pieces.back().record + 1;
  records_[end].seal.store(end_seal(stamp, end), kRelaxed);
  for (const Piece& piece : pieces | std::views::reverse) {
    records_[piece.record].blocks.store(packed(piece), kRelaxed);
    store_in_order(records_[piece.record].seal, reserved_seal(stamp, piece.record, packed(piece)));
  }
  head_.record_count.store(end, kRelaxed);
  head_.block_count.store(pieces.back().position + pieces.back().count, kRelaxed);
}

[[gnu::flatten]] bool UndoLog::try_save_first(std::span<const std::byte> bytes) const noexcept {
  const std::uint64_t stamp = head_.stamp.load(kRelaxed);
  const std::uint64_t first = block_at(bytes.data());
  const Piece piece{first, block_at(&bytes.back()) + 1 - first, 0, 0, 0};
  if (records_[0].seal.load(kRelaxed) != end_seal(stamp, 0) || piece.count > layout_.room ||
      first % kBlocksPerPage + piece.count > kBlocksPerPage)
    return false;
  marks_[first / kBlocksPerPage] = {stamp, bits_for(first, piece.count)};
  append({&piece, 1});
  fill(piece, ops::Stores::kCached);
  return true;
}

void UndoLog::fill(const Piece& piece, ops::Stores stores) const noexcept {
  std::atomic<std::uint64_t>& seal = records_[piece.record].seal;
  const std::uint64_t checksum =
      ops::copy_and_sum(saved_ + piece.position * kBlockBytes, data_of(piece), stores);
  store_in_order(seal, saved_seal(seal.load(kRelaxed), checksum));
}

void UndoLog::prepare_commit(std::uint64_t version) const noexcept {
  store_in_order(head_.commit, commit_seal(head_.stamp.load(kRelaxed), version));
}

bool UndoLog::is_committed(std::uint64_t version) const noexcept {
  return head_.commit.load(kRelaxed) == commit_seal(head_.stamp.load(kRelaxed), version);
}

// No block has two records, so their order does not matter.
bool UndoLog::roll_back() const noexcept {
  const std::uint64_t stamp = head_.stamp.load(kRelaxed);
  std::uint64_t position = 0;
  for (std::uint64_t record = 0; record <= layout_.most_records(); ++record) {
    const std::uint64_t seal = records_[record].seal.load(kRelaxed);
    if (seal == end_seal(stamp, record)) return true;
    const std::uint64_t blocks = records_[record].blocks.load(kRelaxed);
    const Piece piece{blocks >> LogRecord::kCountBits, blocks % (1U << LogRecord::kCountBits),
                      position, record, kNoRun};
    position += piece.count;
    if (piece.first + piece.count > layout_.data_blocks || position > layout_.room) return false;
    const std::uint64_t reserved = reserved_seal(stamp, record, blocks);
    if (seal == reserved) continue;
    const std::span saved(saved_ + piece.position * kBlockBytes, piece.count * kBlockBytes);
    if (seal != saved_seal(reserved, ops::sum_of(saved))) return false;
    std::memcpy(data_of(piece).data(), saved.data(), saved.size());
    crash_point("a record is undone");
  }
  return false;
}

}  // namespace tensord::shm
