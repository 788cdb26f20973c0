#include "ops/loop/strided_loop.h"

#include <algorithm>

#include "ops/loop/summed_copy.h"
#include "ops/loop/thread_pool.h"
#include "ops/loop/tile_copy.h"

namespace tensord::ops {
namespace {

// One thread's buffers, and its walk through tiles.
class Worker {
 public:
  Worker(const TilePlan& plan, const StridedLoop::Addresses& addresses, std::byte* staging,
         Journal* journal)
      : plan_(plan), addresses_(addresses), staging_(staging), journal_(journal) {
    for (std::size_t s = 1; s < plan.stream_count; ++s) {
      const Stream& stream = plan.streams[s];
      if (!stream.constant) continue;
      constants_[s] = gather(s, {addresses[s], 0, 0}, 1, stream.single ? 1 : plan.block_elements);
    }
  }

  void run_tile(std::int64_t index) noexcept {
    const Loop& across = plan_.nest.loops[0];
    const Loop& down = plan_.nest.loops[1];
    const auto [sheet, row, column, rows, columns, first] = plan_.tile(index);
    if (journal_ != nullptr) {
      const std::int64_t element_bytes = plan_.streams[0].element_bytes;
      journal_->reach({addresses_[0] + first * element_bytes,
                       static_cast<std::size_t>(rows * columns * element_bytes)});
    }

    bool buffered = false;
    bool rows_differ = false;  // In the value of a single.
    std::byte* staging = staging_;
    for (std::size_t s = 0; s < plan_.stream_count; ++s) {
      const Stream& stream = plan_.streams[s];
      Plane& plane = planes_[s];
      plane = {addresses_[s] + plan_.nest.offset(s, 2, sheet) + row * down.strides[s] +
                   column * across.strides[s],
               down.strides[s], across.strides[s]};
      if (stream.staged) {
        plane = stage(stream, plane, rows, columns, staging);
        staging += plan_.staging_bytes();
      }
      if (stream.single) {
        rows_differ = rows_differ || !stream.constant;
      } else {
        // A copy converts straight into the output.
        const bool converts = stream.converts() && (s > 0 || plan_.work.kernel != nullptr);
        buffered = buffered || converts || plane.column_stride != stream.element_bytes;
      }
    }

    if (plan_.strided_kernel != nullptr) return run_strided(rows, columns);
    if (plan_.short_row_kernel != nullptr) return run_short_rows(rows, columns);
    const Stream& out = plan_.streams[0];
    if (plan_.staged_count == 0 && columns * out.element_bytes >= shortest_row_) {
      if (plan_.work.kernel != nullptr && !buffered) return run_in_place(rows, columns, first);
      if (plan_.work.formula == Formula::kFill) {
        Element value = plan_.work.parameters.values[0];
        return copy_tile(planes_[0], {value.bytes.data(), 0, 0}, rows, columns, out.element_bytes);
      }
      if (plan_.work.kernel == nullptr && !out.converts() && !plan_.streams[1].converts()) {
        if (planes_[0].data == planes_[1].data) return;
        return copy_tile(planes_[0], planes_[1], rows, columns, out.element_bytes);
      }
    }

    // Short rows are packed several to a block, which is cheaper than a call for each.
    const bool pack = columns * plan_.widest < 2 * kCacheLine && !rows_differ;
    const std::int64_t block_columns = buffered ? std::min(columns, plan_.block_elements) : columns;
    const std::int64_t block_rows = pack ? plan_.block_elements / columns : 1;
    for (std::int64_t r = 0; r < rows; r += block_rows) {
      for (std::int64_t c = 0; c < columns; c += block_columns) {
        if (plan_.staged_count > 0) prefetch_row(r + kRowsAhead, rows, columns);
        run_block(r, c, std::min(block_rows, rows - r), std::min(block_columns, columns - c),
                  first + r * across.size + c);
      }
    }
  }

 private:
  static constexpr std::int64_t kRowsAhead = 4;

  struct alignas(kCacheLine) Buffer {
    std::array<std::byte, kBlockBytes> bytes;
  };

  // Long rows get a cache line of padding, or a power-of-two pitch would put them all in one set.
  static Plane stage(const Stream& stream, Plane from, std::int64_t rows, std::int64_t columns,
                     std::byte* staging) {
    const std::int64_t row_bytes = columns * stream.element_bytes;
    const Plane to{staging, row_bytes + (row_bytes >= 2 * kCacheLine ? kCacheLine : 0),
                   stream.element_bytes};
    copy_tile(to, from, rows, columns, static_cast<std::size_t>(stream.element_bytes));
    return to;
  }

  // The rows of a transposed tile are too short for the hardware to prefetch.
  void prefetch_row(std::int64_t row, std::int64_t rows, std::int64_t columns) const {
    const Plane& out = planes_[0];
    if (row >= rows || out.column_stride != plan_.streams[0].element_bytes) return;
    const std::int64_t bytes = std::min(columns * out.column_stride, kTransposedRowBytes);
    for (std::int64_t offset = 0; offset < bytes; offset += kCacheLine) {
      __builtin_prefetch(out.data + row * out.row_stride + offset, 1, 2);
    }
  }

  static bool is_dense(Plane plane, std::int64_t rows, std::int64_t columns,
                       std::int64_t element_bytes) {
    return (columns == 1 || plane.column_stride == element_bytes) &&
           (rows == 1 || plane.row_stride == columns * element_bytes);
  }

  // The input's elements, contiguous and converted.
  const std::byte* gather(std::size_t s, Plane from, std::int64_t rows, std::int64_t columns) {
    const Stream& stream = plan_.streams[s];
    const std::byte* current = from.data;
    std::byte* spare = buffers_[s][0].bytes.data();
    std::byte* other = buffers_[s][1].bytes.data();
    if (!is_dense(from, rows, columns, stream.element_bytes)) {
      copy_tile({spare, columns * stream.element_bytes, stream.element_bytes}, from, rows, columns,
                static_cast<std::size_t>(stream.element_bytes));
      current = spare;
      std::swap(spare, other);
    }
    for (const Converter step : stream.steps) {
      if (step == nullptr) continue;
      step(spare, current, static_cast<std::size_t>(rows * columns));
      current = spare;
      std::swap(spare, other);
    }
    return current;
  }

  // The kernel takes whole rows where they lie. Only singles may need converting.
  void run_in_place(std::int64_t rows, std::int64_t columns, std::int64_t first) {
    constexpr std::int64_t kMostRows = kBlockBytes / kLargestElement;
    for (std::int64_t row = 0; row < rows; row += kMostRows) {
      Block block{planes_[0].at(row, 0).data,
                  {},
                  static_cast<std::size_t>(columns),
                  static_cast<std::uint64_t>(first + row * columns),
                  &plan_.work.parameters,
                  std::min(kMostRows, rows - row),
                  {planes_[0].row_stride}};
      for (std::size_t s = 1; s < plan_.stream_count; ++s) {
        const Stream& stream = plan_.streams[s];
        const Plane from = planes_[s].at(row, 0);
        if (stream.constant) {
          block.in[s - 1] = constants_[s];
        } else if (stream.converts()) {
          block.in[s - 1] = gather(s, from, block.rows, 1);
          block.row_strides[s] = element_size(plan_.work.inputs[s - 1].given_as);
        } else {
          block.in[s - 1] = from.data;
          block.row_strides[s] = from.row_stride;
        }
      }
      plan_.work.kernel(block);
    }
  }

  // Each row is a block, whose own rows are single elements.
  void run_strided(std::int64_t rows, std::int64_t columns) const {
    Block block{nullptr, {}, 1, 0, &plan_.work.parameters, columns, plan_.nest.loops[0].strides};
    for (std::int64_t row = 0; row < rows; ++row) {
      block.out = planes_[0].at(row, 0).data;
      for (std::size_t s = 1; s < plan_.stream_count; ++s)
        block.in[s - 1] = planes_[s].at(row, 0).data;
      plan_.strided_kernel(block);
    }
  }

  void run_short_rows(std::int64_t rows, std::int64_t columns) const {
    plan_.short_row_kernel({planes_[0].data,
                            {planes_[1].data, planes_[2].data},
                            static_cast<std::size_t>(columns),
                            0,
                            &plan_.work.parameters,
                            rows,
                            plan_.nest.loops[1].strides});
  }

  void run_block(std::int64_t row, std::int64_t column, std::int64_t rows, std::int64_t columns,
                 std::int64_t first) {
    const auto count = static_cast<std::size_t>(rows * columns);
    Block block{nullptr, {}, count, static_cast<std::uint64_t>(first), &plan_.work.parameters};
    for (std::size_t s = 1; s < plan_.stream_count; ++s) {
      const Stream& stream = plan_.streams[s];
      block.in[s - 1] = stream.constant ? constants_[s]
                                        : gather(s, planes_[s].at(row, column), rows,
                                                 stream.single ? 1 : columns);
    }
    const Stream& out = plan_.streams[0];
    const Plane to = planes_[0].at(row, column);
    const bool dense = is_dense(to, rows, columns, out.element_bytes);
    const void* result = block.in[0];
    if (plan_.work.kernel != nullptr) {
      result = block.out = dense && !out.converts() ? to.data : buffers_[0][0].bytes.data();
      plan_.work.kernel(block);
    }
    if (out.converts()) {
      std::byte* const converted = dense ? to.data : buffers_[0][1].bytes.data();
      out.steps[0](converted, result, count);
      result = converted;
    }
    if (result == to.data) return;
    const Plane from{static_cast<std::byte*>(const_cast<void*>(result)),
                     columns * out.element_bytes, out.element_bytes};
    copy_tile(to, from, rows, columns, static_cast<std::size_t>(out.element_bytes));
  }

  const TilePlan& plan_;
  const StridedLoop::Addresses& addresses_;
  std::byte* staging_;
  Journal* journal_;
  const std::int64_t shortest_row_ = vector_bytes();
  std::array<Plane, kMaxStreams> planes_{};
  std::array<const std::byte*, kMaxStreams> constants_{};
  std::array<std::array<Buffer, 2>, kMaxStreams> buffers_;
};

}  // namespace

std::optional<Block> as_single_block(const Elementwise& work) {
  const std::int64_t count = numel(work.out.shape);
  const auto is_ready = [count](const View& view, DType dtype) {
    return view.dtype == dtype && numel(view.shape) == count &&
           is_contiguous(view.shape, view.strides);
  };
  if (work.kernel == nullptr || count == 0 || count > kBlockBytes ||
      !is_ready(work.out, work.result))
    return std::nullopt;
  Block block{work.out.data, {}, static_cast<std::size_t>(count), 0, &work.parameters};
  for (std::size_t i = 0; i < work.input_count; ++i) {
    const Input& input = work.inputs[i];
    const bool ready = input.single
                           ? input.view.dtype == input.rounded_to && numel(input.view.shape) == 1
                           : is_ready(input.view, input.rounded_to);
    if (!ready || input.given_as != input.rounded_to) return std::nullopt;
    block.in[i] = input.view.data;
  }
  return block;
}

StridedLoop::StridedLoop(const Elementwise& work)
    : plan_(work),
      threads_(plan_.elements * plan_.widest < kParallelBytes / plan_.cost
                   ? 1
                   : std::min<std::int64_t>(num_threads(), plan_.tile_count)),
      staging_bytes_(round_up(plan_.staged_count * plan_.staging_bytes(), kCacheLine)) {
  if (staging_bytes_ == 0) return;
  staging_.reset(new std::byte[staging_bytes_ * static_cast<std::size_t>(threads_) + kCacheLine]);
}

void StridedLoop::save_in(Journal& journal) {
  const View& out = plan_.work.out;
  if (plan_.nest.transposed || plan_.elements * plan_.streams[0].element_bytes <= kBlockBytes ||
      !is_dense(out.shape, out.strides))
    return journal.save({out});
  journal.save_when_reached(out);
  journal_ = &journal;
  plan_.cut_tiles(Journal::kStepBytes / plan_.streams[0].element_bytes);
}

void StridedLoop::run() const noexcept {
  Addresses addresses{plan_.work.out.data};
  for (std::size_t i = 0; i < kMaxInputs; ++i) addresses[1 + i] = plan_.work.inputs[i].view.data;
  run(addresses);
}

void StridedLoop::run(const Addresses& addresses) const noexcept {
  if (plan_.tile_count == 0) return;
  const auto misalignment = reinterpret_cast<std::uintptr_t>(staging_.get());
  std::byte* const staging = staging_.get() + (0 - misalignment) % kCacheLine;
  if (threads_ == 1) {
    Worker worker(plan_, addresses, staging, journal_);
    for (std::int64_t tile = 0; tile < plan_.tile_count; ++tile) worker.run_tile(tile);
    if (journal_ != nullptr) finish_streaming();
    return;
  }
  // Small tiles are claimed several at a time.
  const std::int64_t batch =
      ceil_div(kTileBytes / plan_.widest / plan_.cost, plan_.tile_rows * plan_.tile_columns);
  for (std::int64_t tile = batch; journal_ != nullptr && tile < plan_.tile_count; tile += batch)
    journal_->reach({addresses[0] + plan_.tile(tile).first * plan_.streams[0].element_bytes, 1});
  const auto work = [&](Tasks& tasks) {
    Worker worker(plan_, addresses, staging + staging_bytes_ * tasks.thread(), journal_);
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const std::int64_t end = std::min((*task + 1) * batch, plan_.tile_count);
      for (std::int64_t tile = *task * batch; tile < end; ++tile) worker.run_tile(tile);
    }
    if (journal_ != nullptr) finish_streaming();
  };
  parallel_for(ceil_div(plan_.tile_count, batch), static_cast<int>(threads_), std::cref(work));
}

}  // namespace tensord::ops
