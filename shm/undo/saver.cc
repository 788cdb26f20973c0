#include "shm/undo/saver.h"

#include <algorithm>
#include <thread>

#include "core/fail.h"
#include "ops/loop/thread_pool.h"
#include "ops/loop/tile_plan.h"
#include "ops/transfer.h"

namespace tensord::shm {
namespace {

using Piece = UndoLog::Piece;

constexpr std::uint64_t kRecordBytes = kBlocksPerRecord * kBlockBytes;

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
  };
  if (bytes < ops::kParallelBytes) return fill_range(0, pieces.size());
  const std::size_t shares = bytes / kRecordBytes;
  const auto work = [&](ops::Tasks& tasks) {
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const auto share = static_cast<std::size_t>(*task);
      fill_range(pieces.size() * share / shares, pieces.size() * (share + 1) / shares);
    }
  };
  ops::parallel_for(static_cast<std::int64_t>(shares), ops::num_threads(), std::cref(work));
}

void Saver::save_gradually(const ops::View& view) {
  const ops::Footprint footprint{view};
  const std::size_t bytes = ops::bytes_in(view);
  if (bytes <= ops::kTileBytes || !is_dense(view.shape, view.strides)) return save(footprint);
  progress_ = std::vector<std::atomic<Progress>>(bytes / kRecordBytes);
  left_ = reserve({&footprint, 1});
  stores_ = stores_for(bytes_in(left_));

  // Only full records within the view are left, since those are few, and sure to be reached.
  const auto [low, high] = ops::address_range(view);
  const auto is_left = [&, low = low, high = high](const Piece& piece) {
    const auto start = reinterpret_cast<std::intptr_t>(log_.data_of(piece).data());
    return piece.count == kBlocksPerRecord && start >= low &&
           high - start >= std::intptr_t{kRecordBytes};
  };
  const std::ranges::subrange others = std::ranges::stable_partition(left_, is_left);
  fill(others);
  left_.erase(others.begin(), others.end());
}

void Saver::reach(std::span<const std::byte> bytes) noexcept {
  const auto start_of = [this](const Piece& piece) { return log_.data_of(piece).data(); };
  auto piece = std::ranges::partition_point(
      left_, [&](const Piece& each) { return start_of(each) + kRecordBytes <= bytes.data(); });
  for (; piece != left_.end() && start_of(*piece) < bytes.data() + bytes.size(); ++piece) {
    std::atomic<Progress>& progress = progress_[static_cast<std::size_t>(piece - left_.begin())];
    Progress seen = Progress::kEmpty;
    if (progress.compare_exchange_strong(seen, Progress::kFilling)) {
      log_.fill(*piece, stores_);
      progress = Progress::kFull;
    }
    while (progress != Progress::kFull) std::this_thread::yield();  // It is in two tiles.
  }
}

}  // namespace tensord::shm
