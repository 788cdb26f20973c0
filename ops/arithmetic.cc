// The ops that compute each element from the old one and the operands.
#include <algorithm>

#include "core/fail.h"
#include "ops/call.h"
#include "ops/fit.h"
#include "ops/promotion.h"

namespace tensord::ops {
namespace {

bool is_integral(DType dtype) { return kind_of(dtype) <= Kind::kInteger; }

bool equals(const Scalar& scalar, double value) {
  return cast<std::complex<double>>(scalar) == value;
}

bool is_bool(const Operand& operand) {
  const auto* const view = std::get_if<View>(&operand);
  return (view != nullptr ? kind_of(view->dtype) : kind_of(std::get<Scalar>(operand))) ==
         Kind::kBool;
}

// Refuses a destination that cannot take a result of that dtype, and returns the dtype.
DType storable(const Destination& out, DType result) {
  if (is_opaque(result)) refuse_opaque(result);
  check_no_repeats(out.view);
  if (kind_of(result) > kind_of(out.view.dtype)) {
    fail_invalid("the result is ", result, ", which cannot be stored in ", out.view.dtype,
                 "; convert the tensor with to() first");
  }
  return result;
}

// Whether the operand leaves the dtype of a tensor beside it as it is, whatever their ranks.
bool keeps(DType dtype, const Operand& operand) {
  const auto* const view = std::get_if<View>(&operand);
  return view != nullptr ? view->dtype == dtype
                         : kind_of(std::get<Scalar>(operand)) <= kind_of(dtype);
}

template <typename... Operands>
DType promoted(const Operand& first, const Operands&... others) {
  // The usual case. The general rule takes longer than the arithmetic of a small op.
  if (const auto* view = std::get_if<View>(&first); view && (keeps(view->dtype, others) && ...))
    return view->dtype;
  for (const View* view : {std::get_if<View>(&first), std::get_if<View>(&others)...}) {
    if (view != nullptr && (is_float8(view->dtype) || is_opaque(view->dtype)))
      return view->dtype;  // To be refused.
  }
  return result_type({&first, &others...});
}

DType at_least_real(DType dtype) { return is_integral(dtype) ? DType::kFloat32 : dtype; }

void add_or_sub(const Destination& out, const Operand& a, const Operand& b, const Scalar& alpha,
                bool subtract) {
  const DType dtype = storable(out, promoted(a, b));
  check_multiplier(alpha, dtype);
  if (subtract && (is_bool(a) || is_bool(b)))
    fail_invalid("bool cannot take part in a subtraction");
  Call call(out, dtype);
  call.input(a).input(b);
  if (equals(alpha, 1)) return call.run(subtract ? Formula::kSub : Formula::kAdd);
  call.parameter(alpha, dtype).run(subtract ? Formula::kSubScaled : Formula::kAddScaled);
}

void multiply(const Destination& out, const Operand& a, const Operand& b) {
  Call(out, storable(out, promoted(a, b))).input(a).precise_input(b).run(Formula::kMul);
}

// Unlike a sum or a product, a quotient of integers is wrong if an operand wraps on its way in.
void check_divisor(const Operand& divisor, DType dtype) {
  check_promotes(divisor, dtype);
  bool zero = false;
  if (const auto* view = std::get_if<View>(&divisor)) {
    // Rounding to the result's dtype comes first: 256 is zero as a uint8.
    visit_width(element_size(dtype), [&]<typename T>(T) {
      if constexpr (std::is_integral_v<T>)
        zero = !all_within(*view, dtype_of<T>(), 1, std::numeric_limits<T>::max());
    });
  } else {
    check_fits(std::get<Scalar>(divisor), dtype);
    zero = to_element(std::get<Scalar>(divisor), dtype).bytes == Element{}.bytes;
  }
  if (zero) fail_invalid("integer division by zero");
}

void divide(const Destination& out, const Operand& a, const Operand& b, Rounding rounding) {
  if (rounding == Rounding::kNone && is_integral(out.view.dtype)) {
    fail_invalid("dividing ", out.view.dtype, " in place needs a rounding mode, trunc or floor");
  }
  const DType dtype =
      storable(out, rounding == Rounding::kNone ? at_least_real(promoted(a, b)) : promoted(a, b));
  Call call(out, dtype);
  call.input(a).precise_input(b);
  check_promotes(a, dtype);
  if (is_integral(dtype) && numel(out.view.shape) > 0) check_divisor(b, dtype);
  call.run(rounding == Rounding::kNone    ? Formula::kDiv
           : rounding == Rounding::kTrunc ? Formula::kDivTrunc
                                          : Formula::kDivFloor);
}

void unary(const Destination& out, Formula formula, DType dtype) {
  Call(out, storable(out, dtype)).input(out.view).run(formula);
}

// Exponents that have a faster or more exact formula than the general power.
std::optional<Formula> special_power(const Scalar& exponent, DType dtype) {
  if (equals(exponent, 2)) return Formula::kSquare;
  if (is_integral(dtype)) return std::nullopt;
  if (equals(exponent, 3)) return Formula::kCube;
  if (equals(exponent, 0.5)) return Formula::kSqrt;
  if (equals(exponent, -0.5)) return Formula::kRsqrt;
  if (equals(exponent, -1)) return Formula::kReciprocal;
  if (equals(exponent, -2)) return Formula::kInverseSquare;
  return std::nullopt;
}

// A bound must not wrap. One beyond the end of an integer range that it guards bounds nothing.
Scalar checked_bound(const Scalar& bound, DType dtype, bool is_min) {
  return visit_dtype(dtype, [&]<typename T>(T) -> Scalar {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      if (kind_of(bound) == Kind::kInteger && Scalar(cast<T>(bound)) != bound) {
        if ((cast<double>(bound) < 0) != is_min) {
          fail_invalid("the bound ", bound, " leaves no value of ", dtype);
        }
        return is_min ? std::numeric_limits<T>::lowest() : std::numeric_limits<T>::max();
      }
    }
    check_fits(bound, dtype);
    return bound;
  });
}

}  // namespace

void add(const Destination& out, const Operand& other, const Scalar& alpha) {
  add_or_sub(out, out.view, other, alpha, false);
}

void sub(const Destination& out, const Operand& other, const Scalar& alpha) {
  add_or_sub(out, out.view, other, alpha, true);
}

void mul(const Destination& out, const Operand& other) { multiply(out, out.view, other); }

void div(const Destination& out, const Operand& other, Rounding rounding) {
  divide(out, out.view, other, rounding);
}

void pow(const Destination& out, const Operand& exponent) {
  const DType dtype = storable(out, promoted(Operand(out.view), exponent));
  if (const auto* scalar = std::get_if<Scalar>(&exponent)) {
    if (is_integral(dtype) && cast<double>(*scalar) < 0) {
      fail_invalid("integers cannot be raised to the negative power ", *scalar);
    }
    check_fits(*scalar, dtype);
    if (equals(*scalar, 1) && !is_float8(dtype)) return copy(out, out.view);
    if (const auto formula = special_power(*scalar, dtype)) return unary(out, *formula, dtype);
  }
  Call(out, dtype).input(out.view).input(exponent).run(Formula::kPow);
}

void neg(const Destination& out) { unary(out, Formula::kNeg, out.view.dtype); }
void abs(const Destination& out) { unary(out, Formula::kAbs, out.view.dtype); }
void sqrt(const Destination& out) { unary(out, Formula::kSqrt, at_least_real(out.view.dtype)); }
void exp(const Destination& out) { unary(out, Formula::kExp, at_least_real(out.view.dtype)); }
void log(const Destination& out) { unary(out, Formula::kLog, at_least_real(out.view.dtype)); }

void relu(const Destination& out) {
  if (out.view.dtype == DType::kBool) fail_invalid("the operation is not defined for bool");
  clamp(out, Scalar(0), std::nullopt);
}

void clamp(const Destination& out, const std::optional<Operand>& min,
           const std::optional<Operand>& max) {
  if (!min && !max) fail_invalid("at least one of min and max is needed");
  if (min && max && min->index() != max->index()) {
    // Beside a number, PyTorch takes a tensor without dimensions for a number too.
    const bool min_is_view = std::holds_alternative<View>(*min);
    if (const View& view = std::get<View>(min_is_view ? *min : *max); view.shape.empty()) {
      const Operand number = read_scalar(view);
      return clamp(out, min_is_view ? number : *min, min_is_view ? *max : number);
    }
  }
  const Operand self = out.view;
  const DType dtype = storable(out, promoted(self, min.value_or(self), max.value_or(self)));
  Call call(out, dtype);
  check_promotes(self, dtype);
  call.input(self);
  for (const std::optional<Operand>* bound : {&min, &max}) {
    if (!*bound) continue;
    check_promotes(**bound, dtype);
    const auto* const scalar = std::get_if<Scalar>(&**bound);
    call.input(scalar != nullptr ? Operand(checked_bound(*scalar, dtype, bound == &min)) : **bound);
  }
  call.run(!max ? Formula::kMax : !min ? Formula::kMin : Formula::kClamp);
}

void lerp(const Destination& out, const Operand& end, const Operand& weight) {
  const DType dtype = storable(out, promoted(Operand(out.view), end, weight));
  Call call(out, dtype);
  call.input(out.view).input(end);
  std::holds_alternative<Scalar>(weight) ? call.precise_input(weight) : call.input(weight);
  call.run(Formula::kLerp);
}

void addcmul(const Destination& out, const Operand& a, const Operand& b, const Scalar& value) {
  const DType dtype = storable(out, promoted(Operand(out.view), a, b));
  check_multiplier(value, dtype);
  Call(out, dtype)
      .input(out.view)
      .input(a)
      .input(b)
      .parameter(value, compute_dtype(dtype))
      .run(Formula::kAddcmul);
}

void addcdiv(const Destination& out, const Operand& a, const Operand& b, const Scalar& value) {
  const DType dtype = storable(out, at_least_real(promoted(Operand(out.view), a, b)));
  check_multiplier(value, dtype);
  Call(out, dtype)
      .input(out.view)
      .input(a)
      .input(b)
      .parameter(value, compute_dtype(dtype))
      .run(Formula::kAddcdiv);
}

DType result_dtype(Arithmetic op, const Operand& a, const Operand& b) {
  return op == Arithmetic::kDiv ? at_least_real(promoted(a, b)) : promoted(a, b);
}

void compute(Arithmetic op, const View& out, const Operand& a, const Operand& b) {
  check_promotes(a, out.dtype);
  check_promotes(b, out.dtype);
  switch (op) {
    case Arithmetic::kAdd: return add_or_sub({out}, a, b, 1, false);
    case Arithmetic::kSub: return add_or_sub({out}, a, b, 1, true);
    case Arithmetic::kMul:
      return std::holds_alternative<Scalar>(a) ? multiply({out}, b, a) : multiply({out}, a, b);
    case Arithmetic::kDiv: return divide({out}, a, b, Rounding::kNone);
  }
}

}  // namespace tensord::ops
