// Kernels: loops over contiguous elements of one type. They know nothing of shapes or promotion.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/cast.h"

namespace tensord::ops {

inline constexpr std::size_t kMaxInputs = 3;

// With inputs a, b, c and parameters p, q.
enum class Formula {
  kCopy,           // a
  kFill,           // p
  kMaskedFill,     // p where the bool b is set, else a
  kAdd,            // a + b
  kSub,            // a - b
  kAddScaled,      // a + p * b
  kSubScaled,      // a - p * b
  kMul,            // a * b
  kDiv,            // a / b
  kDivTrunc,       // The same, rounded towards zero.
  kDivFloor,       // The same, rounded down.
  kNeg,            // -a
  kAbs,            // |a|
  kSqrt,           // sqrt(a)
  kRsqrt,          // 1 / sqrt(a)
  kExp,            // e^a
  kLog,            // ln(a)
  kPow,            // a^b
  kSquare,         // a * a
  kCube,           // a * a * a
  kReciprocal,     // 1 / a
  kInverseSquare,  // 1 / (a * a)
  kMax,            // The greater of a and b, or NaN if either is.
  kMin,            // Likewise the lesser.
  kClamp,          // min(max(a, b), c)
  kLerp,           // a + c * (b - a)
  kAddcmul,        // a + p * b * c
  kAddcdiv,        // a + p * b / c
  kUniform,        // Random in [p, q), and at most the third parameter.
  kNormal,         // Random with mean p and standard deviation q.
  kCompare,        // A bool, from a kernel of comparison.h.
};

struct Parameters {
  std::array<Element, 3> values;  // Of the kernel's type.
  std::uint64_t seed = 0;
};

// Rows of `count` elements. `out` is either exactly one of the inputs or apart from all of them.
struct Block {
  void* out;
  std::array<const void*, kMaxInputs> in;
  std::size_t count;
  std::uint64_t first;  // How many elements precede these in the whole op.
  const Parameters* parameters;
  std::int64_t rows = 1;
  std::array<std::int64_t, 1 + kMaxInputs> row_strides{};  // In bytes: out's, then the inputs'.

  void skip_row() noexcept {
    out = static_cast<std::byte*>(out) + row_strides[0];
    for (std::size_t i = 0; i < kMaxInputs; ++i)
      in[i] = static_cast<const std::byte*>(in[i]) + row_strides[1 + i];
    first += count;
  }
};

using Kernel = void (*)(const Block&) noexcept;

// For a kernel that has no loop over rows: calls it on each.
void row_by_row(Kernel kernel, const Block& block) noexcept;

// Rows that are shorter than this CPU's vectors are slow.
std::int64_t vector_bytes() noexcept;

// The best kernel for this CPU, or null if the formula has no meaning for the dtype.
Kernel find_float_kernel(Formula formula, DType dtype);
Kernel find_integer_kernel(Formula formula, DType dtype);
Kernel find_complex_kernel(Formula formula, DType dtype);

// For float16 and bfloat16, with parameters of float32. Where this is null, the float32 kernel is
// used on converted blocks.
Kernel find_half_kernel(Formula formula, DType dtype);

// The commonest formulas have a second kernel, whose last inputs are singles: one value for each
// row, as a number or a broadcast column gives. Beside half-precision types they are float32.
constexpr std::size_t single_count(Formula formula) { return formula == Formula::kClamp ? 2 : 1; }
Kernel find_float_singles_kernel(Formula formula, DType dtype);
Kernel find_integer_singles_kernel(Formula formula, DType dtype);

// For blocks whose rows have one element, and so may lie at any distance. Only the cheapest
// formulas have such a kernel, on elements of 4 and 8 bytes. The results are those of the others.
Kernel find_strided_kernel(Formula formula, DType dtype);

// The same formulas for rows that are shorter than a vector. `b` may be a single.
Kernel find_short_row_kernel(Formula formula, DType dtype, bool is_b_single);

// These only move elements.
Kernel find_masked_fill_kernel(std::size_t element_bytes);
Kernel find_fill_kernel(std::size_t element_bytes);

// Returns visitor(T{}), where T is a plain type of that many bytes.
template <typename Visitor>
decltype(auto) visit_width(std::size_t bytes, const Visitor& visitor) {
  switch (bytes) {
    case 1: return visitor(std::uint8_t{});
    case 2: return visitor(std::uint16_t{});
    case 4: return visitor(std::uint32_t{});
    case 8: return visitor(std::uint64_t{});
    default: return visitor(std::array<std::uint64_t, 2>{});
  }
}

}  // namespace tensord::ops
