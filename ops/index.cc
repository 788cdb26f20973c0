// The ops that update the slices that an index picks.
#include <algorithm>
#include <unordered_map>

#include "core/fail.h"
#include "ops/accelerator.h"
#include "ops/call.h"
#include "ops/fit.h"
#include "ops/loop/indexed_loop.h"

namespace tensord::ops {
namespace {

// The slices of a view along one dimension. A 0-d view is one slice.
struct Slices {
  Slices(const View& view, std::size_t dim)
      : data(view.data), dtype(view.dtype), accelerator(view.accelerator) {
    for (std::size_t d = 0; d < view.shape.size(); ++d) {
      if (d == dim) {
        count = view.shape[d];
        byte_stride = view.strides[d] * static_cast<std::int64_t>(element_size(dtype));
      } else {
        shape.push_back(view.shape[d]);
        strides.push_back(view.strides[d]);
      }
    }
  }

  View operator[](std::int64_t i) const {
    return {data + i * byte_stride, dtype, shape, strides, accelerator};
  }

  std::byte* data;
  DType dtype;
  const Accelerator* accelerator;
  std::int64_t count = 1;
  std::int64_t byte_stride = 0;
  Shape shape;
  Strides strides;
};

// An accelerator updates many slices at once. Round k has each position's k-th occurrence, so no
// two of them write the same element, and sums keep the order that they have on the CPU.
void run_in_rounds(const Destination& out, const Elementwise& work,
                   std::span<const std::int64_t> positions, const Slices& to, const Slices& from) {
  if (positions.empty()) return out.before_writing ? out.before_writing() : void();
  std::vector<std::vector<SliceOffsets>> rounds;
  std::unordered_map<std::int64_t, std::size_t> occurrences;
  for (std::int64_t i = 0; const std::int64_t position : positions) {
    const std::size_t round = occurrences[position]++;
    if (round == rounds.size()) rounds.emplace_back();
    rounds[round].push_back({position * to.byte_stride, i++ * from.byte_stride});
  }
  std::vector<SliceOffsets> table;
  for (const auto& round : rounds) table.insert(table.end(), round.begin(), round.end());
  const Layout layout = contiguous_layout({std::ssize(table), 2}, DType::kInt64);

  // The upload also orders what follows after the caller's earlier work.
  const Accelerator& accelerator = *out.view.accelerator;
  const PrivateCopy uploaded(view_of(reinterpret_cast<std::byte*>(table.data()), layout),
                             DType::kInt64, &accelerator);
  const auto* next = reinterpret_cast<const SliceOffsets*>(uploaded.view().data);

  for (const auto& round : rounds)
    accelerator.run(work, {std::exchange(next, next + round.size()), round.size()},
                    out.before_writing);

  accelerator.finish();
}

// Applies `work`, whose last input is the source, to each pair of slices in the index's order.
void update_slices(const Destination& out, std::int64_t dim, const View& index, View source,
                   Elementwise work) {
  check_no_repeats(out.view);
  const std::size_t d = wrap_dim(dim, std::max<std::size_t>(out.view.shape.size(), 1));
  if ((index.dtype != DType::kInt64 && index.dtype != DType::kInt32) || index.shape.size() > 1) {
    fail_invalid("the index is ", index.dtype, " of shape ", index.shape,
                 " but must be a vector of int64 or int32");
  }
  if (source.dtype != out.view.dtype) {
    fail_invalid("the source is ", source.dtype, " but the tensor is ", out.view.dtype);
  }
  std::optional<PrivateCopy> source_copy;
  const Accelerator* const accelerator = out.view.accelerator;
  if (source.accelerator != accelerator || may_overlap(out.view, source))
    source = source_copy.emplace(source, source.dtype, accelerator).view();
  const Slices to(out.view, d);
  const Slices from(source, d);
  if (from.count != numel(index.shape) || from.shape != to.shape) {
    fail_invalid("the source has shape ", source.shape, " but must have the tensor's, ",
                 out.view.shape, ", with the index's length, ", numel(index.shape),
                 ", in dimension ", dim);
  }
  // What is checked is a copy, so a process that ignores the lock cannot send us out of bounds.
  const PrivateCopy index_copy(index, DType::kInt64);
  const std::span positions(reinterpret_cast<const std::int64_t*>(index_copy.view().data),
                            static_cast<std::size_t>(from.count));
  // As unsigned numbers, negative positions are too large.
  if (to.count == 0 || !all_within(index_copy.view(), DType::kUInt64, 0, to.count - 1)) {
    for (const std::int64_t position : positions) {
      if (position >= 0 && position < to.count) continue;
      fail_invalid("index ", position, " is out of range for dimension ", dim, " of the shape ",
                   out.view.shape);
    }
  }

  work.out = to[0];
  for (std::size_t i = 0; i < work.input_count; ++i) work.inputs[i].view = to[0];
  work.inputs[work.input_count - 1].view = from[0];
  if (accelerator != nullptr) return run_in_rounds(out, work, positions, to, from);
  specialize_kernel(work);
  IndexedLoop loop(work, positions, to.byte_stride, from.byte_stride);
  if (out.journal != nullptr) loop.save_in(*out.journal);
  if (out.before_writing) out.before_writing();
  loop.run();
}

}  // namespace

void index_add(const Destination& out, std::int64_t dim, const View& index, const View& source,
               const Scalar& alpha) {
  const DType dtype = out.view.dtype;
  check_multiplier(alpha, dtype);
  check_magnitude_fits(alpha, dtype);
  Elementwise work;
  work.formula = cast<std::complex<double>>(alpha) == 1.0 ? Formula::kAdd : Formula::kAddScaled;
  work.dtype = dtype;
  work.kernel = kernel_for(work.formula, dtype);
  work.result = compute_dtype(dtype);
  work.parameters.values[0] =
      to_element(load_scalar(to_element(alpha, dtype).bytes.data(), dtype), work.result);
  work.add_input({{}, dtype, work.result});
  work.add_input({{}, dtype, work.result});
  update_slices(out, dim, index, source, work);
}

void index_copy(const Destination& out, std::int64_t dim, const View& index, const View& source) {
  if (is_opaque(source.dtype) && source.dtype == out.view.dtype)
    return index_copy(as_bytes(out), dim, index, as_bytes(source));
  Elementwise work;
  work.dtype = work.result = out.view.dtype;
  work.add_input({{}, work.result, work.result});
  update_slices(out, dim, index, source, work);
}

}  // namespace tensord::ops
