// Host memory that is registered with CUDA, which GPUs then reach without a copy in between.
#pragma once

#include <memory>
#include <span>

#include "cuda/gpu.h"
#include "os/mapping.h"

namespace tensord::cuda {

// The first that this process has a context on, or else the first of all: a context for nothing but
// a registration would cost another GPU's memory. Throws as visible_gpus() does.
const Gpu& gpu_in_use();

// Registers the bytes for every GPU, until the result is destroyed. That must come before they are
// unmapped, and after the work that uses them. The same range may be registered several times, but
// no other that overlaps it. Neighbours may have a page in common.
std::shared_ptr<void> register_host_memory(const Gpu& gpu, std::span<std::byte> bytes,
                                           MapMode access);

}  // namespace tensord::cuda
