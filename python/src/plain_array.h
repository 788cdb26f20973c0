// A shortcut past tensord._arrays, whose questions take ten times as long as a small op.
#pragma once

#include "python/src/bridge.h"

namespace tensord::python {

// The memory of an ordinary NumPy array, or torch tensor on the CPU, which `owner` then keeps.
// Nothing for whatever needs a copy or a refusal, and for subclasses: those take the long way.
std::optional<ArrayView> plain_array(nb::handle value, nb::object& owner);

}  // namespace tensord::python
