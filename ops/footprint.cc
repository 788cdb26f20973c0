#include "ops/footprint.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace tensord::ops {
namespace {

struct Step {
  std::int64_t byte_stride;
  std::int64_t count;
};

// The last step is the outermost.
void visit_runs(std::span<const Step> steps, std::span<std::byte> run,
                const std::function<void(std::span<std::byte>)>& visit) {
  if (steps.empty()) return visit(run);
  for (std::int64_t i = 0; i < steps.back().count; ++i) {
    visit_runs(steps.first(steps.size() - 1),
               {run.data() + i * steps.back().byte_stride, run.size()}, visit);
  }
}

}  // namespace

void for_each_run(const Footprint& footprint, std::int64_t gap_bytes,
                  const std::function<void(std::span<std::byte>)>& visit) {
  const View& view = footprint.view;
  const auto element_bytes = static_cast<std::int64_t>(element_size(view.dtype));
  std::byte* lowest = view.data;
  std::array<Step, kMaxRank> storage;
  std::size_t rank = 0;
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] == 0) return;
    if (view.shape[d] == 1) continue;
    const std::int64_t byte_stride = view.strides[d] * element_bytes;
    if (byte_stride < 0) lowest += byte_stride * (view.shape[d] - 1);
    storage[rank++] = {std::abs(byte_stride), view.shape[d]};
  }
  std::span steps(storage.data(), rank);
  std::ranges::sort(steps, {}, &Step::byte_stride);

  std::int64_t run_bytes = element_bytes;
  for (; !steps.empty() && steps[0].byte_stride <= run_bytes + gap_bytes; steps = steps.subspan(1))
    run_bytes += steps[0].byte_stride * (steps[0].count - 1);
  for (const std::int64_t position : footprint.positions) {
    visit_runs(steps,
               {lowest + position * footprint.byte_stride, static_cast<std::size_t>(run_bytes)},
               visit);
  }
}

}  // namespace tensord::ops
