// The seam between tensord and CUDA. A build picks one source file to implement it.
#pragma once

#include <tensord/device.h>

namespace tensord::cuda {

// Returns if tensors can be placed on the device, and throws Unsupported with the reason if not.
// Nothing ever falls back to host memory.
void require_device(const Device& device);

}  // namespace tensord::cuda
