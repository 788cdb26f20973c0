// The one strided loop under every op.
//
// It cuts the output into tiles, and shares them among threads. Of each tile, a kernel gets runs
// that are contiguous and of its own dtype: straight from memory where they are so already, else
// through buffers that stay in the first-level cache.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "ops/journal.h"
#include "ops/loop/tile_plan.h"

namespace tensord::ops {

// The loop's common case without its planning, which costs more than a small op itself: if the
// kernel can take every operand as it lies in memory, in one call, this is that call's argument.
std::optional<Block> as_single_block(const Elementwise& work);

class StridedLoop {
 public:
  // The first element of the output, then of each input.
  using Addresses = std::array<std::byte*, kMaxStreams>;

  // Does all that can fail. `work` must outlive the loop.
  explicit StridedLoop(const Elementwise& work);

  // Has the journal save the output. Call it last before run().
  void save_in(Journal& journal);

  void run() const noexcept;

  // The same work on other memory of the same layout.
  void run(const Addresses& addresses) const noexcept;

 private:
  TilePlan plan_;
  Journal* journal_ = nullptr;  // If it is to reach each tile.
  std::int64_t threads_;
  std::size_t staging_bytes_;             // For each thread.
  std::unique_ptr<std::byte[]> staging_;  // NOLINT(modernize-avoid-c-arrays): not zeroed
};

}  // namespace tensord::ops
