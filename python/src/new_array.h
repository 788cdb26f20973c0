#pragma once

#include <memory>
#include <span>

#include "python/src/bridge.h"

namespace tensord::python {

// A writable, contiguous NumPy array that keeps `memory` alive. It is several times quicker than
// any constructor that NumPy gives to Python code.
nb::object new_array(std::shared_ptr<std::byte> memory, std::span<const std::int64_t> shape,
                     nb::handle dtype);

}  // namespace tensord::python
