#include "core/views.h"

#include <algorithm>
#include <bitset>
#include <utility>

#include "core/fail.h"

namespace tensord::views {
namespace {

// PyTorch lets most operations treat a 0-d tensor as having the dimensions 0 and -1.
std::size_t wrap_dim_or_scalar(std::int64_t dim, const Layout& layout) {
  return wrap_dim(dim, std::max<std::size_t>(layout.shape.size(), 1));
}

std::ptrdiff_t position(std::size_t dim) { return static_cast<std::ptrdiff_t>(dim); }

}  // namespace

Layout narrow(Layout layout, std::int64_t dim, std::int64_t start, std::int64_t length) {
  const std::size_t d = wrap_dim(dim, layout.shape.size());
  const std::int64_t size = layout.shape[d];
  const std::int64_t first = start < 0 ? start + size : start;
  if (first < 0 || first > size || length < 0 || length > size - first) {
    fail_invalid("a length of ", length, " from ", start, " is out of range for dimension ", dim,
                 " of the shape ", layout.shape);
  }
  layout.offset += first * layout.strides[d];
  layout.shape[d] = length;
  return layout;
}

Layout select(Layout layout, std::int64_t dim, std::int64_t index) {
  const std::size_t d = wrap_dim(dim, layout.shape.size());
  const std::int64_t size = layout.shape[d];
  if (index < -size || index >= size) {
    fail_invalid("index ", index, " is out of range for dimension ", dim, " of the shape ",
                 layout.shape);
  }
  layout.offset += (index < 0 ? index + size : index) * layout.strides[d];
  layout.shape.erase(layout.shape.begin() + position(d));
  layout.strides.erase(layout.strides.begin() + position(d));
  return layout;
}

Layout slice(Layout layout, std::int64_t dim, std::int64_t start, std::int64_t stop,
             std::int64_t step) {
  const std::size_t d = wrap_dim(dim, layout.shape.size());
  if (step <= 0) fail_invalid("the step is ", step, " but must be positive");
  const std::int64_t size = layout.shape[d];
  const auto bound = [size](std::int64_t index) {
    return std::clamp<std::int64_t>(index < 0 ? index + size : index, 0, size);
  };
  const std::int64_t span = bound(stop) - bound(start);
  layout.offset += bound(start) * layout.strides[d];
  layout.shape[d] = span <= 0 ? 0 : (span - 1) / step + 1;
  // A step beyond the size selects one element, and its product with the stride could overflow.
  if (step <= size) layout.strides[d] *= step;
  return layout;
}

Layout transpose(Layout layout, std::int64_t dim0, std::int64_t dim1) {
  const std::size_t a = wrap_dim_or_scalar(dim0, layout);
  const std::size_t b = wrap_dim_or_scalar(dim1, layout);
  if (a != b) {
    std::swap(layout.shape[a], layout.shape[b]);
    std::swap(layout.strides[a], layout.strides[b]);
  }
  return layout;
}

Layout permute(const Layout& layout, Dims order) {
  Layout result{layout.dtype, {}, {}, layout.offset};
  std::bitset<kMaxRank> seen;
  for (const std::int64_t dim : order) {
    const std::size_t d = wrap_dim(dim, layout.shape.size());
    seen.set(d);
    result.shape.push_back(layout.shape[d]);
    result.strides.push_back(layout.strides[d]);
  }
  if (order.size() != layout.shape.size() || seen.count() != order.size()) {
    fail_invalid(order, " must name each dimension of the shape ", layout.shape, " once");
  }
  return result;
}

Layout expand(const Layout& layout, Dims shape) {
  const auto refuse = [&] {
    fail_invalid("the shape ", layout.shape, " cannot expand to ", shape,
                 "; only sizes of 1 and new leading dimensions can");
  };
  if (shape.size() < layout.shape.size()) refuse();
  Layout result{layout.dtype, {shape.begin(), shape.end()}, Strides(shape.size()), layout.offset};
  const std::size_t added = shape.size() - layout.shape.size();
  for (std::size_t d = 0; d < layout.shape.size(); ++d) {
    std::int64_t& size = result.shape[added + d];
    if (size == -1 || size == layout.shape[d]) {
      size = layout.shape[d];
      result.strides[added + d] = layout.strides[d];
    } else if (layout.shape[d] != 1) {
      refuse();
    }
  }
  check_shape(result.shape, result.dtype);
  return result;
}

Layout squeeze(const Layout& layout, std::optional<std::int64_t> dim) {
  const std::size_t only = dim ? wrap_dim_or_scalar(*dim, layout) : 0;
  Layout result{layout.dtype, {}, {}, layout.offset};
  for (std::size_t d = 0; d < layout.shape.size(); ++d) {
    if (layout.shape[d] == 1 && (!dim || d == only)) continue;
    result.shape.push_back(layout.shape[d]);
    result.strides.push_back(layout.strides[d]);
  }
  return result;
}

Layout unsqueeze(Layout layout, std::int64_t dim) {
  const std::size_t d = wrap_dim(dim, layout.shape.size() + 1);
  const std::int64_t stride = d < layout.shape.size() ? layout.shape[d] * layout.strides[d] : 1;
  layout.shape.insert(layout.shape.begin() + position(d), 1);
  layout.strides.insert(layout.strides.begin() + position(d), stride);
  check_shape(layout.shape, layout.dtype);
  return layout;
}

Layout reinterpret(Layout layout, DType dtype) {
  const auto from = static_cast<std::int64_t>(element_size(layout.dtype));
  const auto to = static_cast<std::int64_t>(element_size(dtype));
  const Layout old = layout;
  layout.dtype = dtype;
  if (from == to) return layout;
  bool whole = !layout.shape.empty() && layout.strides.back() == 1;
  const auto rescale = [&](std::int64_t& count) {
    whole = whole && count * from % to == 0;
    count = count * from / to;
  };
  rescale(layout.offset);
  for (std::size_t d = 0; d < layout.shape.size(); ++d) {
    rescale(d + 1 < layout.shape.size() ? layout.strides[d] : layout.shape[d]);
  }
  if (!whole) {
    fail_invalid("the shape ", old.shape, " of ", old.dtype, " with strides ", old.strides,
                 " and offset ", old.offset, " does not make whole elements of ", dtype,
                 " along a contiguous last dimension");
  }
  return layout;
}

Shape infer_shape(const Layout& layout, Shape shape) {
  const Shape asked = shape;
  const std::int64_t count = numel(layout.shape);
  const auto unknown = std::find(shape.begin(), shape.end(), -1);
  if (unknown != shape.end()) *unknown = 1;
  check_shape(shape, layout.dtype);
  if (unknown != shape.end()) {
    if (numel(shape) == 0) fail_invalid("the -1 in the shape ", asked, " could be any size");
    *unknown = count / numel(shape);
  }
  if (numel(shape) != count) {
    fail_invalid("the shape ", asked, " cannot hold the ", count, " elements of the shape ",
                 layout.shape);
  }
  return shape;
}

std::optional<Layout> reshape(const Layout& layout, const Shape& shape) {
  if (shape == layout.shape) return layout;
  Layout result{layout.dtype, shape, contiguous_strides(shape), layout.offset};
  if (is_contiguous(layout.shape, layout.strides)) return result;

  // From the innermost outwards, each new dimension takes a factor of a run of evenly spaced
  // elements. A run grows by the next old dimension only if that continues it.
  const Layout old = squeeze(layout, std::nullopt);
  std::size_t next = old.shape.size();
  std::int64_t run = 1;
  std::int64_t stride = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    while (run % shape[d] != 0) {
      --next;
      if (run == 1) stride = old.strides[next];
      if (old.strides[next] != run * stride) return std::nullopt;
      run *= old.shape[next];
    }
    result.strides[d] = stride;
    stride *= shape[d];
    run /= shape[d];
  }
  return result;
}

Shape flattened_shape(const Layout& layout, std::int64_t first, std::int64_t last) {
  const std::size_t from = wrap_dim_or_scalar(first, layout);
  const std::size_t to = wrap_dim_or_scalar(last, layout);
  if (from > to) fail_invalid("dimension ", first, " comes after dimension ", last);
  if (layout.shape.empty()) return {1};
  Shape shape = layout.shape;
  shape[from] = numel(Dims(shape).subspan(from, to - from + 1));
  shape.erase(shape.begin() + position(from + 1), shape.begin() + position(to + 1));
  return shape;
}

}  // namespace tensord::views
