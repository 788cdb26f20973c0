// An op as the strided loop sees it: a kernel, and where its operands are.
#pragma once

#include <array>

#include "ops/kernels/kernel.h"
#include "ops/view.h"

namespace tensord::ops {

struct Input {
  View view;
  DType rounded_to;     // Converted to this first,
  DType given_as;       // and then to this for the kernel.
  bool single = false;  // The kernel takes one value of it for each row.
};

// Each input must broadcast to the output, and be either the output itself or apart from it.
struct Elementwise {
  Formula formula = Formula::kCopy;
  DType dtype = DType::kFloat32;   // Of the operation.
  Kernel kernel = nullptr;         // The CPU's. Null copies the one input.
  DType result = DType::kFloat32;  // What the kernel writes.
  View out;
  std::array<Input, kMaxInputs> inputs{};
  std::size_t input_count = 0;
  Parameters parameters;

  void add_input(const Input& input) { inputs[input_count++] = input; }
};

}  // namespace tensord::ops
