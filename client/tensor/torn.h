// The check that stands in for a lock's, where memory is handed out without one.
#pragma once

#include <tensord/tensor.h>

namespace tensord::internal {

// Throws Torn if the tensor is, unless the caller is inside a guard on it: that one has accepted
// it.
void check_whole(const Tensor& tensor);

}  // namespace tensord::internal
