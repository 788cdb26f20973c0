// How an op is cut into tiles and blocks.
#pragma once

#include <algorithm>

#include "ops/kernels/convert.h"
#include "ops/loop/loop_nest.h"

namespace tensord::ops {

// A block is what the kernel gets at once when anything is buffered.
inline constexpr std::int64_t kBlockBytes = 4096;

// The bytes of one stream in a tile: the share that a thread takes at once and, for a transposed
// input, what must stay in the second-level cache.
inline constexpr std::int64_t kTileBytes = 256 << 10;
inline constexpr std::int64_t kTransposedRowBytes = 1024;
inline constexpr std::int64_t kCacheLine = 64;

// Below this many bytes, waking a thread costs more than it saves.
inline constexpr std::int64_t kParallelBytes = 512 << 10;

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

// One operand's way between memory and the kernel.
struct Stream {
  std::int64_t element_bytes = 0;
  std::array<Converter, 2> steps{};  // In order. Either may be null.
  bool constant = false;             // One value, so its block is prepared only once.
  bool single = false;               // As in Input.
  bool staged = false;               // Transposed a tile at a time before its blocks are read.

  bool converts() const { return steps[0] != nullptr || steps[1] != nullptr; }
};

// A rectangle in the first two loops. A sheet is one turn of all the others.
struct Tile {
  std::int64_t sheet;
  std::int64_t row;
  std::int64_t column;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t first;  // How many elements the loops have before it.
};

struct TilePlan {
  // `work` must outlive the plan.
  explicit TilePlan(const Elementwise& work);

  // Into tiles of at most so many elements, in place of the constructor's.
  void cut_tiles(std::int64_t tile_elements);

  Tile tile(std::int64_t index) const noexcept {
    const Loop& across = nest.loops[0];
    const Loop& down = nest.loops[1];
    const std::int64_t column = index % tiles_across * tile_columns;
    const std::int64_t row = index / tiles_across % tiles_down * tile_rows;
    const std::int64_t sheet = index / tiles_across / tiles_down;
    return {sheet,
            row,
            column,
            std::min(tile_rows, down.size - row),
            std::min(tile_columns, across.size - column),
            (sheet * down.size + row) * across.size + column};
  }

  // For one staged stream.
  std::size_t staging_bytes() const {
    return static_cast<std::size_t>(tile_rows * (tile_columns * widest + kCacheLine));
  }

  const Elementwise& work;
  LoopNest nest;
  std::array<Stream, kMaxStreams> streams;
  std::size_t stream_count;
  std::size_t staged_count = 0;
  Kernel strided_kernel = nullptr;    // If set, it takes every element where it lies.
  Kernel short_row_kernel = nullptr;  // Likewise, for every row.
  std::int64_t widest;                // The largest element at any step, in bytes.
  std::int64_t cost;  // Slow formulas count each byte so many times, for tiles and threads.
  std::int64_t elements = 1;
  std::int64_t block_elements = 0;
  std::int64_t tile_rows = 0;
  std::int64_t tile_columns = 0;
  std::int64_t tiles_down = 0;
  std::int64_t tiles_across = 0;
  std::int64_t tile_count = 0;
};

}  // namespace tensord::ops
