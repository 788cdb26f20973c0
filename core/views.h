// PyTorch's views, as arithmetic on layouts. Each takes a checked layout, refuses bad arguments,
// and returns a layout whose elements are among those of the first.
#pragma once

#include <optional>

#include "core/layout.h"

namespace tensord::views {

Layout narrow(Layout layout, std::int64_t dim, std::int64_t start, std::int64_t length);
Layout select(Layout layout, std::int64_t dim, std::int64_t index);
// Python's [start:stop:step]: the bounds are clamped, and the step must be positive.
Layout slice(Layout layout, std::int64_t dim, std::int64_t start, std::int64_t stop,
             std::int64_t step);
Layout transpose(Layout layout, std::int64_t dim0, std::int64_t dim1);
Layout permute(const Layout& layout, Dims order);
Layout expand(const Layout& layout, Dims shape);
Layout squeeze(const Layout& layout, std::optional<std::int64_t> dim);
Layout unsqueeze(Layout layout, std::int64_t dim);
Layout reinterpret(Layout layout, DType dtype);

// `shape` with its -1, if any, resolved so that it has as many elements as `layout`.
Shape infer_shape(const Layout& layout, Shape shape);

// The same elements in an inferred shape, or nothing if no strides can express that.
std::optional<Layout> reshape(const Layout& layout, const Shape& shape);

// The shape with the dimensions from `first` to `last` merged.
Shape flattened_shape(const Layout& layout, std::int64_t first, std::int64_t last);

}  // namespace tensord::views
