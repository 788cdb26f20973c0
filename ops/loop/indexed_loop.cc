#include "ops/loop/indexed_loop.h"

#include <algorithm>
#include <cstdlib>

#include "ops/kernels/scatter.h"
#include "ops/loop/summed_copy.h"
#include "ops/loop/thread_pool.h"
#include "ops/loop/tile_copy.h"

namespace tensord::ops {
namespace {

// Fewer than this are not worth a vector kernel's call.
constexpr std::int64_t kFewElements = 8;

// So many positions are taken at once.
constexpr std::size_t kBatch = 1024;

}  // namespace

IndexedLoop::IndexedLoop(const Elementwise& work, std::span<const std::int64_t> positions,
                         std::int64_t out_stride, std::int64_t source_stride)
    : work_(work),
      positions_(positions),
      out_stride_(out_stride),
      source_stride_(source_stride),
      nest_(work),
      element_bytes_(static_cast<std::int64_t>(element_size(work.dtype))),
      slice_elements_(numel(work.out.shape)) {
  const Loop& row = nest_.loops[0];
  const bool has_rows = nest_.depth == 2 && row.strides[0] == element_bytes_ &&
                        row.strides[work.input_count] == element_bytes_;
  const bool lies_across = std::abs(out_stride) < std::abs(row.strides[0]) && positions.size() > 1;
  if (slice_elements_ < kFewElements || lies_across) {
    way_ = Way::kElements;
  } else if (has_rows && row.size >= kFewElements &&
             slice_elements_ * element_bytes_ < kParallelBytes) {
    way_ = Way::kRows;
  } else {
    slice_loop_.emplace(work);
  }
}

void IndexedLoop::save_in(Journal& journal) {
  const Footprint footprint{work_.out, positions_, out_stride_};
  if (way_ != Way::kRows) return journal.save(footprint);
  journal.save_slices_when_reached(footprint);
  journal_ = &journal;
}

void IndexedLoop::run() const noexcept {
  const std::int64_t line_bytes = std::ssize(positions_) * element_bytes_;
  if (line_bytes == 0 || slice_elements_ == 0) return;
  const int threads = line_bytes < kParallelBytes / slice_elements_ ? 1 : num_threads();
  const auto share_out = [threads](const auto& update) {
    if (threads == 1) return update(0);
    const auto work = [&](Tasks& tasks) {
      while (const std::optional<std::int64_t> share = tasks.next()) update(*share);
    };
    parallel_for(threads, threads, std::cref(work));
  };
  switch (way_) {
    case Way::kElements:
      // A few elements are likely neighbours, and threads would fight over their cache lines.
      if (slice_elements_ < kFewElements) return update_elements(0, slice_elements_);
      return share_out([&](std::int64_t share) {
        update_elements(slice_elements_ * share / threads, slice_elements_ * (share + 1) / threads);
      });
    case Way::kRows:
      if (journal_ != nullptr) reach_borders(threads);
      return share_out([&](std::int64_t share) {
        update_share_of_rows(share, threads);
        if (journal_ != nullptr) finish_streaming();
      });
    case Way::kSlices:
      for (std::size_t i = 0; i < positions_.size(); ++i)
        slice_loop_->run({target(i), work_.input_count == 1 ? source(i) : target(i), source(i)});
  }
}

// Those from `begin` to `end` of every slice.
void IndexedLoop::update_elements(std::int64_t begin, std::int64_t end) const noexcept {
  const ScatterKernel kernel = find_scatter_kernel(work_.formula, work_.dtype);
  const Loop& inner = nest_.loops[0];
  // Neighbours go through the index together, so that a cache line is fetched once.
  const std::size_t batch = slice_elements_ < kFewElements ? kBatch : positions_.size();
  for (std::size_t done = 0; done < positions_.size(); done += batch) {
    const std::span positions = positions_.subspan(done, std::min(batch, positions_.size() - done));
    for (std::int64_t element = begin; element < end;) {
      const std::int64_t stop = std::min(end, (element / inner.size + 1) * inner.size);
      kernel({work_.out.data + nest_.offset(0, 0, element), out_stride_,
              source(done) + nest_.offset(work_.input_count, 0, element), source_stride_, positions,
              &work_.parameters, stop - element, inner.strides[0],
              inner.strides[work_.input_count]});
      element = stop;
    }
  }
}

// Each share is a range of the output, with about as many of the positions as any other.
std::int64_t IndexedLoop::start_of_share(std::size_t share, std::size_t shares) const noexcept {
  if (share == 0) return 0;
  if (share == shares) return INT64_MAX;
  std::array<std::int64_t, 128> sample;
  for (std::size_t k = 0; k < sample.size(); ++k)
    sample[k] = positions_[k * positions_.size() / sample.size()];
  const auto start = sample.begin() + static_cast<std::ptrdiff_t>(share * sample.size() / shares);
  std::ranges::nth_element(sample, start);
  return *start;
}

// The neighbours on both sides of each border between shares, which two threads must not reach.
void IndexedLoop::reach_borders(std::size_t shares) const noexcept {
  for (std::size_t share = 1; share < shares; ++share) {
    const std::int64_t start = start_of_share(share, shares);
    for (std::size_t i = 0; i < positions_.size(); ++i) {
      if (positions_[i] == start || positions_[i] == start - 1) journal_->reach_slice(i);
    }
  }
}

void IndexedLoop::update_share_of_rows(std::size_t share, std::size_t shares) const noexcept {
  const std::int64_t low = start_of_share(share, shares);
  const auto length = static_cast<std::uint64_t>(start_of_share(share + 1, shares) - low);
  std::array<std::size_t, kBatch> picked;
  for (std::size_t i = 0; i < positions_.size();) {
    std::size_t count = 0;
    for (; i < positions_.size() && count < kBatch; ++i) {
      picked[count] = i;  // With no branch, which would be guessed wrong half of the time.
      count += static_cast<std::uint64_t>(positions_[i] - low) < length ? 1 : 0;
    }
    update_rows(std::span(picked).first(count));
  }
}

// For those places in the index.
void IndexedLoop::update_rows(std::span<const std::size_t> picked) const noexcept {
  const Loop& row = nest_.loops[0];
  const Loop& down = nest_.loops[1];
  // The hardware cannot guess the next row, but follows a long one by itself.
  const std::int64_t row_bytes = row.size * element_bytes_;
  const std::int64_t fetched_bytes = row_bytes <= 1024 ? row_bytes : 2 * kCacheLine;
  const std::size_t ahead = row_bytes <= 256 ? 16 : 8;
  Block block{nullptr,   {},          static_cast<std::size_t>(row.size), 0, &work_.parameters,
              down.size, down.strides};
  for (std::size_t k = 0; k < picked.size(); ++k) {
    // A miss in the TLB stalls even a prefetch, so several rows take theirs at the same time.
    constexpr std::size_t kTogether = 16;
    for (std::size_t j = k + ahead;
         k % kTogether == 0 && j < std::min(k + ahead + kTogether, picked.size()); ++j)
      __builtin_prefetch(target(picked[j]));
    if (k + ahead < picked.size()) {
      const std::byte* const next = target(picked[k + ahead]);
      for (std::int64_t at = 0; at < fetched_bytes; at += kCacheLine) __builtin_prefetch(next + at);
      __builtin_prefetch(next + fetched_bytes - 1);
    }
    if (journal_ != nullptr) journal_->reach_slice(picked[k]);
    std::byte* const to = target(picked[k]);
    std::byte* const from = source(picked[k]);
    if (work_.kernel == nullptr) {
      copy_tile({to, down.strides[0], element_bytes_}, {from, down.strides[1], element_bytes_},
                down.size, row.size, element_bytes_);
    } else {
      block.out = to;
      block.in = {to, from};
      work_.kernel(block);
    }
  }
}

}  // namespace tensord::ops
