// What every op does between its own checks and the strided loop.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "ops/loop/strided_loop.h"
#include "ops/transfer.h"

namespace tensord::ops {

// float32 for the half-precision types, else the type itself.
DType compute_dtype(DType dtype);

// Refuses a formula that has no meaning for the dtype.
Kernel kernel_for(Formula formula, DType dtype);

// For the CPU, swaps kernel_for()'s kernel for a faster one that suits the inputs, if there is one:
// one that takes singles, or half-precision elements as they are stored. The results are the same.
void specialize_kernel(Elementwise& work);

// The same elements as uint8, which is how those of an opaque dtype are moved.
inline View as_bytes(View view) {
  view.dtype = DType::kUInt8;
  return view;
}
inline Destination as_bytes(const Destination& out) { return out.seen_as(as_bytes(out.view)); }

inline bool broadcasts_to(Dims from, Dims to) {
  const auto fits = [](std::int64_t size, std::int64_t goal) { return size == 1 || size == goal; };
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(), fits);
}

// Refuses a destination such as expand() makes.
void check_no_repeats(const View& out);

// Refuses a multiplier, such as alpha, of a higher kind than what it multiplies.
void check_multiplier(const Scalar& value, DType dtype);

// One run of the strided loop, which owns the scalars and copies that it reads.
class Call {
 public:
  // The operands are rounded to `dtype`, and so is the result before it is stored.
  Call(const Destination& out, DType dtype);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Adds an input, which must broadcast to the destination.
  Call& input(const Operand& operand) { return input(operand, dtype_, work_.result); }

  // The same, but a single value keeps the precision of the computation, as in PyTorch's products
  // and quotients of half-precision tensors.
  Call& precise_input(const Operand& operand);

  Call& input(const Operand& operand, DType rounded_to, DType given_as);

  // Sets the next parameter, rounded to `rounded_to`, which it must fit.
  Call& parameter(const Scalar& value, DType rounded_to);
  Call& seed(std::uint64_t seed);

  // For kernels that move elements without computing on them.
  Call& without_widening();

  void run(Formula formula);

 private:
  void run_on_cpu();

  const Destination& out_;
  DType dtype_;
  Elementwise work_;
  std::size_t parameter_count_ = 0;
  std::array<Element, kMaxInputs> scalars_;
  std::array<std::unique_ptr<PrivateCopy>, kMaxInputs> copies_;
};

}  // namespace tensord::ops
