// A shortcut past NumPy for the commonest comparisons, with the results that it would give.
#pragma once

#include "python/src/bridge.h"

namespace tensord::python {

void bind_comparison(TensorClass& tensor);

}  // namespace tensord::python
