#pragma once

#include <memory>
#include <span>

#include "python/src/bridge.h"

namespace tensord::python {

// A writable, contiguous NumPy array that keeps `memory` alive. It is several times quicker than
// any constructor that NumPy gives to Python code.
nb::object new_array(std::shared_ptr<std::byte> memory, std::span<const std::int64_t> shape,
                     nb::handle dtype);

// As numpy.empty(shape, bool), and the address of its elements.
std::pair<nb::object, std::byte*> new_bool_array(std::span<const std::int64_t> shape);

}  // namespace tensord::python
