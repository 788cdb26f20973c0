// The ops that write values without computing on the old ones.
#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "ops/call.h"
#include "ops/fit.h"
#include "ops/kernels/element_math.h"

namespace tensord::ops {
namespace {

// The one value of a number or of a tensor without dimensions, which must fit the dtype.
Scalar single_value(const Operand& operand, DType dtype) {
  const auto* const view = std::get_if<View>(&operand);
  if (view != nullptr && !view->shape.empty()) {
    fail_invalid("the value has shape ", view->shape,
                 " but must be a scalar or have no dimensions");
  }
  const Scalar value = view != nullptr ? read_scalar(*view) : std::get<Scalar>(operand);
  check_fits(value, dtype);
  return value;
}

// The greatest value of a real dtype that is below `bound` once that is rounded to it.
double below(double bound, DType dtype) {
  return visit_dtype(dtype, [bound]<typename T>(T) -> double {
    if constexpr (kIsSmallFloat<T>) {
      const T rounded = cast<T>(bound);
      const auto bits =
          rounded == 0 ? T(-0.0F).bits() + 1 : rounded.bits() + (rounded > 0 ? -1 : 1);
      return static_cast<float>(T::from_bits(static_cast<decltype(rounded.bits())>(bits)));
    } else if constexpr (std::is_floating_point_v<T>) {
      return std::nextafter(static_cast<T>(bound), -std::numeric_limits<T>::infinity());
    } else {
      return bound;
    }
  });
}

// Runs `draw` on a real destination: for a complex one, on its real and imaginary parts.
template <typename Draw>
void draw_parts(const Destination& out, const Draw& draw) {
  check_no_repeats(out.view);
  const View& view = out.view;
  if (kind_of(view.dtype) != Kind::kComplex) return draw(out);
  Shape shape;
  Strides strides;
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    shape.push_back(view.shape[d]);
    strides.push_back(2 * view.strides[d]);
  }
  shape.push_back(2);
  strides.push_back(1);
  const DType part = view.dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
  draw(out.seen_as({view.data, part, shape, strides, view.accelerator}));
}

// Otherwise a source on another device is first copied to the destination's.
bool can_transfer(const View& out, const View& source) {
  return out.accelerator != source.accelerator && numel(out.shape) > 0 &&
         std::equal(out.shape.begin(), out.shape.end(), source.shape.begin(), source.shape.end()) &&
         (out.accelerator == nullptr || is_contiguous(out.shape, out.strides));
}

// Seeds that differ little would otherwise give shifted copies of one sequence.
std::uint64_t scrambled(std::uint64_t seed) { return math::random_bits(seed, 0); }

}  // namespace

void fill(const Destination& out, const Operand& value) {
  const DType dtype = out.view.dtype;
  const Scalar single = single_value(value, dtype);
  if (is_opaque(dtype)) return fill(as_bytes(out), single);
  Call(out, dtype).without_widening().parameter(single, dtype).run(Formula::kFill);
}

void copy(const Destination& out, const Operand& source) {
  check_no_repeats(out.view);
  const auto* const view = std::get_if<View>(&source);
  if (view == nullptr) return fill(out, source);
  if (is_opaque(out.view.dtype) || is_opaque(view->dtype)) {
    if (view->dtype == out.view.dtype) return copy(as_bytes(out), as_bytes(*view));
    refuse_opaque(is_opaque(view->dtype) ? view->dtype : out.view.dtype);
  }
  check_floats_fit(*view, out.view.dtype);
  if (out.journal == nullptr) {  // These two know of none, and a transfer can fail halfway.
    if (can_transfer(out.view, *view)) return transfer(out, *view);
    constexpr std::uint64_t kBeyondCaches = 32 << 20;
    if (try_bulk_copy(out, *view, kBeyondCaches)) return;
  }
  // The conversion is the output's, so that it writes straight into the destination.
  Call(out, view->dtype).without_widening().input(source).run(Formula::kCopy);
}

void masked_fill(const Destination& out, const View& mask, const Operand& value) {
  check_no_repeats(out.view);
  if (mask.dtype != DType::kBool) fail_invalid("the mask is ", mask.dtype, " but must be bool");
  const DType dtype = out.view.dtype;
  if (is_opaque(dtype)) return masked_fill(as_bytes(out), mask, single_value(value, dtype));
  Call(out, dtype)
      .without_widening()
      .input(out.view)
      .input(mask, DType::kBool, DType::kBool)
      .parameter(single_value(value, dtype), dtype)
      .run(Formula::kMaskedFill);
}

void uniform(const Destination& out, double from, double to, std::uint64_t seed) {
  if (!(from <= to) || !std::isfinite(to - from)) {
    fail_invalid("the range from ", Scalar(from), " to ", Scalar(to), " must be finite and ascend");
  }
  draw_parts(out, [&](const Destination& parts) {
    const DType dtype = parts.view.dtype;
    kernel_for(Formula::kUniform, dtype);  // Refuses the dtype before its range is looked at.
    check_fits(to - from, compute_dtype(dtype));
    Call(parts, dtype)
        .parameter(from, dtype)
        .parameter(to, dtype)
        .parameter(std::max(from, below(to, dtype)), dtype)
        .seed(scrambled(seed))
        .run(Formula::kUniform);
  });
}

void normal(const Destination& out, double mean, double deviation, std::uint64_t seed) {
  if (!(deviation >= 0)) {
    fail_invalid("the standard deviation is ", Scalar(deviation), " but must not be negative");
  }
  // The two parts of a complex number share its variance.
  if (kind_of(out.view.dtype) == Kind::kComplex) deviation /= std::sqrt(2.0);
  draw_parts(out, [&](const Destination& parts) {
    const DType dtype = parts.view.dtype;
    kernel_for(Formula::kNormal, dtype);
    Call(parts, dtype)
        .parameter(mean, compute_dtype(dtype))
        .parameter(deviation, compute_dtype(dtype))
        .seed(scrambled(seed))
        .run(Formula::kNormal);
  });
}

}  // namespace tensord::ops
