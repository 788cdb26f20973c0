// A plain scalar statement of what the ops compute: one element at a time, with no tiles, buffers,
// vectors or threads.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "ops/ops.h"

namespace tensord::test {

// Calls `visit` with each index of the shape, in row-major order.
void for_each_index(Dims shape, const std::function<void(Dims)>& visit);

// The address of the element that broadcasting pairs with `index`.
std::byte* element_at(const ops::View& view, Dims index);

Scalar round_to(const Scalar& value, DType dtype);

// The op of that name on one element `a`, with operands `b` and `c` and the multiplier `p`, in the
// arithmetic of `dtype`.
Scalar reference(std::string_view op, DType dtype, const Scalar& a, const Scalar& b,
                 const Scalar& c, const Scalar& p);

}  // namespace tensord::test
