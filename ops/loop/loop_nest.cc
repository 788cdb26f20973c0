#include "ops/loop/loop_nest.h"

#include <algorithm>
#include <cstdlib>

namespace tensord::ops {
namespace {

// The stride in bytes along the dimension that is `back` from the last, as broadcasting has it.
std::int64_t broadcast_stride(const View& view, std::size_t back) {
  if (back >= view.shape.size()) return 0;
  const std::size_t d = view.shape.size() - 1 - back;
  return view.shape[d] == 1 ? 0
                            : view.strides[d] * static_cast<std::int64_t>(element_size(view.dtype));
}

bool continues(const Loop& inner, const Loop& outer) {
  for (std::size_t s = 0; s < kMaxStreams; ++s) {
    if (outer.strides[s] != inner.strides[s] * inner.size) return false;
  }
  return true;
}

}  // namespace

LoopNest::LoopNest(const Elementwise& work) {
  const View& out = work.out;
  const std::span inputs(work.inputs.data(), work.input_count);
  std::size_t count = 0;
  for (std::size_t back = 0; back < out.shape.size(); ++back) {
    Loop loop{out.shape[out.shape.size() - 1 - back], {broadcast_stride(out, back)}};
    if (loop.strides[0] == 0) continue;
    for (std::size_t i = 0; i < inputs.size(); ++i)
      loop.strides[1 + i] = broadcast_stride(inputs[i].view, back);
    std::size_t place = count++;
    for (; place > 0 && std::abs(loops[place - 1].strides[0]) > std::abs(loop.strides[0]);
         --place) {
      loops[place] = loops[place - 1];
    }
    loops[place] = loop;
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (depth > 0 && continues(loops[depth - 1], loops[i])) {
      loops[depth - 1].size *= loops[i].size;
    } else {
      loops[depth++] = loops[i];
    }
  }
  for (std::size_t s = 1; s <= inputs.size() && !transposed; ++s) {
    std::size_t densest = 0;
    for (std::size_t i = 1; i < depth; ++i) {
      const std::int64_t stride = std::abs(loops[i].strides[s]);
      if (stride != 0 && stride < std::abs(loops[densest].strides[s])) densest = i;
    }
    transposed = densest != 0;
    if (transposed) std::rotate(&loops[1], &loops[densest], &loops[densest] + 1);
  }
  while (depth < 2) loops[depth++] = {1, {}};
}

}  // namespace tensord::ops
