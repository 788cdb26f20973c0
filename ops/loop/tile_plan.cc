#include "ops/loop/tile_plan.h"

#include <algorithm>
#include <cstdlib>

namespace tensord::ops {
namespace {

std::int64_t width(DType dtype) { return static_cast<std::int64_t>(element_size(dtype)); }

bool is_slow(Formula formula) {
  using enum Formula;
  return formula == kExp || formula == kLog || formula == kPow || formula == kDivFloor ||
         formula == kUniform || formula == kNormal;
}

// Few elements in a row are better packed into blocks. Elements a multiple of 1 KiB apart share a
// few sets of the cache, where a write straight after each read is slower than separate passes.
bool suits_strided_kernel(const Loop& row, std::int64_t element_bytes) {
  return row.strides[0] != element_bytes && row.size >= 8 && row.strides[0] % 1024 != 0;
}

bool suits_short_row_kernel(const Loop& row, std::int64_t element_bytes) {
  return row.size * element_bytes < vector_bytes() && row.strides[0] == element_bytes &&
         row.strides[1] == element_bytes &&
         (row.strides[2] == element_bytes || row.strides[2] == 0);
}

}  // namespace

TilePlan::TilePlan(const Elementwise& work)
    : work(work),
      nest(work),
      stream_count(1 + work.input_count),
      widest(std::max(width(work.result), width(work.out.dtype))),
      cost(is_slow(work.formula) ? 4 : 1) {
  if (numel(work.out.shape) == 0) return;
  const std::span loops(nest.loops.data(), nest.depth);
  for (const Loop& loop : loops) elements *= loop.size;
  streams[0] = {width(work.out.dtype), {find_converter(work.out.dtype, work.result)}};
  for (std::size_t s = 1; s < stream_count; ++s) {
    const Input& input = work.inputs[s - 1];
    Stream& stream = streams[s];
    stream = {width(input.view.dtype),
              {find_converter(input.rounded_to, input.view.dtype),
               find_converter(input.given_as, input.rounded_to)}};
    stream.constant = std::all_of(loops.begin(), loops.end(),
                                  [s](const Loop& loop) { return loop.strides[s] == 0; });
    stream.single = input.single;
    if (stream.single) continue;
    stream.staged = nest.transposed && elements * stream.element_bytes > kBlockBytes &&
                    loops[1].strides[s] != 0 &&
                    std::abs(loops[1].strides[s]) < std::abs(loops[0].strides[s]);
    staged_count += stream.staged ? 1 : 0;
    widest =
        std::max({widest, stream.element_bytes, width(input.rounded_to), width(input.given_as)});
  }
  block_elements = std::min(kBlockBytes / widest, elements);
  if (staged_count == 0 && std::ranges::none_of(streams, &Stream::converts)) {
    if (suits_strided_kernel(loops[0], streams[0].element_bytes)) {
      strided_kernel = find_strided_kernel(work.formula, work.result);
    } else if (suits_short_row_kernel(loops[0], streams[0].element_bytes)) {
      short_row_kernel = find_short_row_kernel(work.formula, work.result, loops[0].strides[2] == 0);
    }
  }
  cut_tiles(kTileBytes / widest / cost);
}

void TilePlan::cut_tiles(std::int64_t tile_elements) {
  const std::int64_t columns = nest.loops[0].size;
  const std::int64_t rows = nest.loops[1].size;
  const std::int64_t squarish = std::max(kTransposedRowBytes / widest, tile_elements / rows);
  tile_columns = std::min(columns, staged_count > 0 ? squarish : tile_elements);
  tile_rows = std::min(rows, tile_elements / tile_columns);
  tiles_across = ceil_div(columns, tile_columns);
  tiles_down = ceil_div(rows, tile_rows);
  tile_count = elements / (rows * columns) * tiles_down * tiles_across;
}

}  // namespace tensord::ops
