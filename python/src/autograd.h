// Making autograd notice our ops, as it does PyTorch's own.
//
// PyTorch counts the writes to a tensor, and refuses a backward pass through one whose count has
// moved since the forward pass. Views and detached copies share the counter, and may outlive the
// tensor. So a torch storage over our memory carries a holder for each counter: an empty torch
// tensor that shares it, and keeps no memory alive. This is not in Python, where torch.compile
// would trace it.
#pragma once

#include "python/src/bridge.h"

namespace tensord::python {

// Counts a write on every torch tensor over that storage. Call it with the GIL, after an op.
void tell_autograd(const Tensor& written);

// The same after a guard on these has been undone: for every storage under an atomic one's lock.
void tell_autograd_of_undo(std::span<const Tensor> locked);

void bind_autograd(nb::module_& module);

}  // namespace tensord::python
