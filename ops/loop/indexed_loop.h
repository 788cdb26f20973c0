// The loop under the index ops: one op on many pairs of slices.
//
// It writes only the slices at the given positions. Each element gets its updates from one thread
// and in the index's order, so the result is that of a plain loop over the index.
#pragma once

#include <span>

#include "ops/loop/strided_loop.h"

namespace tensord::ops {

class IndexedLoop {
 public:
  // `work` is on the first slice of the output and of the source, which is its last input. Any
  // other input is the output. Slice i of the source goes to slice positions[i], which must exist.
  // Strides are the bytes between slices. Does all that can fail, and keeps the references.
  IndexedLoop(const Elementwise& work, std::span<const std::int64_t> positions,
              std::int64_t out_stride, std::int64_t source_stride);

  // Has the journal save the slices that will be written. Call it last before run().
  void save_in(Journal& journal);

  void run() const noexcept;

 private:
  enum class Way {
    kElements,  // A slice is a few elements, or lies across the memory. Each is a scatter.
    kRows,      // A slice is contiguous rows, which the kernel takes as they are.
    kSlices,    // Anything else, and slices large enough to share among threads.
  };

  std::byte* target(std::size_t i) const { return work_.out.data + positions_[i] * out_stride_; }
  std::byte* source(std::size_t i) const {
    return work_.inputs[work_.input_count - 1].view.data +
           static_cast<std::int64_t>(i) * source_stride_;
  }

  void update_elements(std::int64_t begin, std::int64_t end) const noexcept;
  std::int64_t start_of_share(std::size_t share, std::size_t shares) const noexcept;
  void reach_borders(std::size_t shares) const noexcept;
  void update_share_of_rows(std::size_t share, std::size_t shares) const noexcept;
  void update_rows(std::span<const std::size_t> picked) const noexcept;

  const Elementwise& work_;
  std::span<const std::int64_t> positions_;
  std::int64_t out_stride_;
  std::int64_t source_stride_;
  LoopNest nest_;
  std::int64_t element_bytes_;
  std::int64_t slice_elements_;
  Way way_ = Way::kSlices;
  std::optional<StridedLoop> slice_loop_;  // For kSlices.
  Journal* journal_ = nullptr;             // For kRows.
};

}  // namespace tensord::ops
