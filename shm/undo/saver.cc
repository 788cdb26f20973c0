#include "shm/undo/saver.h"

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "ops/loop/thread_pool.h"
#include "ops/loop/tile_plan.h"
#include "ops/transfer.h"

namespace tensord::shm {
namespace {

using Piece = UndoLog::Piece;

static_assert(kBlocksPerPage * kBlockBytes == ops::Journal::kStepBytes);

std::uintptr_t page_of(const std::byte* address) noexcept {
  return reinterpret_cast<std::uintptr_t>(address) / ops::Journal::kStepBytes;
}

std::uint64_t bytes_in(std::span<const Piece> pieces) noexcept {
  std::uint64_t blocks = 0;
  for (const Piece& piece : pieces) blocks += piece.count;
  return blocks * kBlockBytes;
}

// The log is seldom read, but a small one is quickest to write where the last one was.
ops::Stores stores_for(std::uint64_t bytes) noexcept {
  constexpr std::uint64_t kBeyondCaches = 8 << 20;
  return bytes < kBeyondCaches ? ops::Stores::kCached : ops::Stores::kPastTheCache;
}

}  // namespace

std::vector<Piece> Saver::reserve(std::span<const ops::Footprint> footprints) const {
  std::vector<Piece> pieces;
  try {
    pieces = log_.reserve(footprints);
    for (const std::shared_ptr<Savepoint>& savepoint : savepoints_) {
      for (const ops::Footprint& footprint : footprints) savepoint->save(footprint);
    }
    return pieces;
  } catch (const std::bad_alloc&) {
    fill(pieces);  // The transaction may write to them later.
    fail(ErrorCode::kOutOfMemory, "this process has no memory left to make the write undoable");
  }
}

void Saver::fill(std::span<const Piece> pieces) const noexcept {
  const std::uint64_t bytes = bytes_in(pieces);
  const ops::Stores stores = stores_for(bytes);
  const auto fill_range = [&](std::size_t begin, std::size_t end) {
    // The hardware cannot guess the next piece, but follows a long one by itself.
    constexpr std::size_t kAhead = 8;
    constexpr std::size_t kMostFetched = 1024;
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kAhead < pieces.size()) {
        const std::span<const std::byte> next = log_.data_of(pieces[i + kAhead]);
        for (std::size_t at = 0; at < std::min(next.size(), kMostFetched); at += kBlockBytes)
          __builtin_prefetch(&next[at]);
      }
      log_.fill(pieces[i], stores);
    }
    if (stores == ops::Stores::kPastTheCache) ops::finish_streaming();
  };
  if (bytes < ops::kParallelBytes) return fill_range(0, pieces.size());
  const std::size_t shares = bytes / ops::kTileBytes;
  const auto work = [&](ops::Tasks& tasks) {
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const auto share = static_cast<std::size_t>(*task);
      fill_range(pieces.size() * share / shares, pieces.size() * (share + 1) / shares);
    }
  };
  ops::parallel_for(static_cast<std::int64_t>(shares), ops::num_threads(), std::cref(work));
}

void Saver::save_run(std::span<std::byte> run) {
  if (savepoints_.empty() && log_.try_save_first(run)) return;
  const std::array shape{std::ssize(run)};
  const std::array<std::int64_t, 1> strides{1};
  save(ops::Footprint{{run.data(), DType::kUInt8, shape, strides}});
}

// A piece's part must be below `count`, and the pieces of one part must be neighbours.
template <typename PartOf>
void Saver::leave_parts(const ops::Footprint& footprint, std::size_t count, const PartOf& part_of) {
  parts_.resize(count);  // First, since nothing may fail once there are records to fill.
  left_ = reserve({&footprint, 1});
  if (!left_.empty() && left_[0].run == UndoLog::kNoRun) return fill(left_);
  stores_ = stores_for(bytes_in(left_));
  for (std::size_t i = 0; i < left_.size(); ++i) {
    auto& [begin, end] = parts_[part_of(left_[i])];
    if (end == 0) begin = i;
    end = i + 1;
  }
}

// For a part that is done already it writes nothing, so any threads may call it then.
void Saver::fill_part(std::size_t part) noexcept {
  for (auto& [next, end] = parts_[part]; next < end; ++next) log_.fill(left_[next], stores_);
}

void Saver::save_when_reached(const ops::View& view) {
  first_page_ = page_of(view.data);
  leave_parts(
      {view}, page_of(view.data + ops::bytes_in(view) - 1) - first_page_ + 1,
      [this](const Piece& piece) { return page_of(log_.data_of(piece).data()) - first_page_; });
}

void Saver::reach(std::span<const std::byte> bytes) noexcept {
  for (std::uintptr_t page = page_of(bytes.data()); page <= page_of(&bytes.back()); ++page)
    fill_part(page - first_page_);
}

// A slice that is one run has its own pieces, but for what an earlier one in the list has: all of
// it if that is at the same position, and the block at its edge if that is a neighbour.
void Saver::save_slices_when_reached(const ops::Footprint& footprint) {
  const ops::View& slice = footprint.view;
  if (ops::bytes_in(slice) < kBlockBytes || !is_dense(slice.shape, slice.strides))
    return save(footprint);
  leave_parts(footprint, footprint.positions.size(), [](const Piece& piece) { return piece.run; });
}

void Saver::reach_slice(std::size_t i) noexcept {
  if (!parts_.empty()) fill_part(i);
}

}  // namespace tensord::shm
