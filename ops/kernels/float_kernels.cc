// Kernels for the real types. float16 and bfloat16 are widened to float32 in registers.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "ops/kernels/formulas.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/float_kernels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>
#include "ops/kernels/element_loop-inl.h"
#include "ops/kernels/half_vectors-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {
namespace {

// For elements stored as S, and computed as T.
template <typename S, typename T = std::conditional_t<kIsSmallFloat<S>, float, S>>
struct Kernels {
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;
  static constexpr std::size_t kMaxLanes = hn::MaxLanes(D{});
  using LaneArray = std::array<T, kMaxLanes>;

  static V all(T value) { return hn::Set(D{}, value); }
  static V parameter(const Block& block, std::size_t index) {
    return all(block.parameters->values[index].as<T>());
  }

  // What a kernel computes at once.
  using Step = decltype(load_step(static_cast<const S*>(nullptr)));
  static std::size_t step_size() { return hn::Lanes(D{}) * (std::is_same_v<Step, V> ? 1 : 2); }

  // Input kAt at element i of a row. The first kArrays inputs are arrays, and the rest singles.
  template <std::size_t kAt, std::size_t kArrays>
  static HWY_INLINE auto input(const Block& row, V single, std::size_t i) {
    if constexpr (kAt < kArrays) {
      return load_step(static_cast<const S*>(row.in[kAt]) + i);
    } else {
      return single;
    }
  }

  // Every element goes through the same vector code, so that a result never depends on its
  // position. A row's last step may overlap the one before, so it is read first and written last.
  template <std::size_t kInputs, V (*kFunction)(V, V, V, V), std::size_t kSingles = 0>
  static void loop(const Block& block) noexcept {
    constexpr std::size_t kArrays = kInputs - kSingles;
    const std::size_t step = step_size();
    if (block.count < step) return padded(loop<kInputs, kFunction, kSingles>, kArrays, block);
    const std::size_t last = block.count - step;
    const V p = parameter(block, 0);
    for (Block row = block; row.rows > 0; --row.rows, row.skip_row()) {
      const V b = kArrays < 2 && kInputs >= 2 ? all(*static_cast<const T*>(row.in[1])) : p;
      const V c = kArrays < 3 && kInputs >= 3 ? all(*static_cast<const T*>(row.in[2])) : p;
      const auto compute = [&](std::size_t i) HWY_ATTR __attribute__((always_inline)) {
        return apply_to_step<kFunction>(input<0, kArrays>(row, p, i), input<1, kArrays>(row, b, i),
                                        input<2, kArrays>(row, c, i), p);
      };
      auto* const out = static_cast<S*>(row.out);
      const Step end = compute(last);
      for (std::size_t i = 0; i < last; i += step) store(compute(i), out + i);
      store(end, out + last);
    }
  }

  // Runs a kernel on rows that are shorter than a step, by way of longer copies.
  static HWY_NOINLINE void padded(Kernel kernel, std::size_t arrays, Block row) noexcept {
    std::array<std::array<S, 2 * kMaxLanes>, kMaxInputs> copies;
    for (; row.rows > 0; --row.rows, row.skip_row()) {
      Block whole{copies[0].data(), row.in, step_size(), 0, row.parameters};
      for (std::size_t i = 0; i < arrays; ++i) {
        copies[i].fill(S(1));
        whole.in[i] = std::memcpy(copies[i].data(), row.in[i], row.count * sizeof(S));
      }
      kernel(whole);
      std::memcpy(row.out, whole.out, row.count * sizeof(S));
    }
  }

  // Vector code that holds on a range only. Lanes outside it, NaN included, go to `kExact`.
  template <T (*kExact)(T, T)>
  static HWY_INLINE V patched(V a, V b, V fast, hn::Mask<D> in_range) {
    if (hn::AllTrue(D{}, in_range)) [[likely]]
      return fast;
    return hn::IfThenElse(in_range, fast, lane_by_lane(kExact, a, b));
  }

  static HWY_NOINLINE V lane_by_lane(T (*function)(T, T), V a, V b) {
    LaneArray left;
    LaneArray right;
    store(a, left.data());
    store(b, right.data());
    for (std::size_t i = 0; i < hn::Lanes(D{}); ++i) left[i] = function(left[i], right[i]);
    return load(left.data());
  }

  static T libm_exp(T x, T /*unused*/) { return std::exp(x); }
  static T libm_log(T x, T /*unused*/) { return std::log(x); }
  static T libm_pow(T x, T y) { return std::pow(x, y); }

  // NOLINTBEGIN(readability-named-parameter): all share the signature (a, b, c, p)
  static V add(V a, V b, V, V) { return a + b; }
  static V sub(V a, V b, V, V) { return a - b; }
  static V add_scaled(V a, V b, V, V p) { return hn::MulAdd(p, b, a); }
  static V sub_scaled(V a, V b, V, V p) { return hn::NegMulAdd(p, b, a); }
  static V mul(V a, V b, V, V) { return a * b; }
  static V div(V a, V b, V, V) { return a / b; }
  static V neg(V a, V, V, V) { return hn::Neg(a); }
  static V abs(V a, V, V, V) { return hn::AndNot(hn::SignBit(D{}), a); }
  static V square(V a, V, V, V) { return a * a; }
  static V cube(V a, V, V, V) { return a * a * a; }
  static V reciprocal(V a, V, V, V) { return all(1) / a; }
  static V inverse_square(V a, V, V, V) { return all(1) / (a * a); }
  static V sqrt(V a, V, V, V) { return hn::Sqrt(a); }
  static V rsqrt(V a, V, V, V) { return all(1) / hn::Sqrt(a); }
  static V addcmul(V a, V b, V c, V p) { return hn::MulAdd(p * b, c, a); }
  static V addcdiv(V a, V b, V c, V p) { return a + p * b / c; }
  static V max(V a, V b, V, V) { return hn::IfThenElse(hn::Or(a < b, hn::IsNaN(b)), b, a); }
  static V min(V a, V b, V, V) { return hn::IfThenElse(hn::Or(b < a, hn::IsNaN(b)), b, a); }
  static V clamp(V a, V b, V c, V p) { return min(max(a, b, b, p), c, c, p); }

  // From the nearer end, so that the weights 0 and 1 give the ends exactly.
  static V lerp(V a, V b, V weight, V) {
    const auto near_a = hn::Abs(weight) < all(T{0.5});
    return hn::MulAdd(hn::IfThenElse(near_a, weight, weight - all(1)), b - a,
                      hn::IfThenElse(near_a, a, b));
  }

  static V exp(V a, V, V, V) {
    const auto in_range = hn::Abs(a) < all(sizeof(T) == 4 ? 87 : 700);
    return patched<libm_exp>(a, a, hn::Exp(D{}, hn::IfThenElseZero(in_range, a)), in_range);
  }

  static V log(V a, V, V, V) {
    using Limits = std::numeric_limits<T>;
    const auto in_range = hn::And(a > all(Limits::min()), a < all(Limits::max()));
    return patched<libm_log>(a, a, hn::Log(D{}, hn::IfThenElse(in_range, a, all(1))), in_range);
  }

  // For the half-precision types only, whose rounding hides the error of the logarithm.
  static V pow(V a, V b, V, V) {
    using Limits = std::numeric_limits<T>;
    const auto positive = hn::And(a > all(Limits::min()), a < all(Limits::max()));
    const V power = b * hn::Log(D{}, hn::IfThenElse(positive, a, all(1)));
    const auto in_range = hn::And(positive, hn::Abs(power) < all(87));
    return patched<libm_pow>(a, b, hn::Exp(D{}, hn::IfThenElseZero(in_range, power)), in_range);
  }

#if HWY_TARGET != HWY_SCALAR && HWY_HAVE_FLOAT64
  // The same for float32, by way of doubles. Its series stop where the next term is below a tenth
  // of a float's last place, which takes half the steps of a double's own log and exp.
  static V pow_by_doubles(V a, V b, V, V) {
    const hn::Half<D> half;
    const hn::Repartition<double, D> wide;
    const hn::RebindToSigned<D> ints;
    using Limits = std::numeric_limits<T>;
    const auto in_range = hn::And(hn::And(a >= all(Limits::min()), a < all(Limits::max())),
                                  hn::Abs(b) < all(Limits::max()));

    // a is m * 2^e, with m from sqrt(1/2) to sqrt(2).
    const auto bits = hn::BitCast(ints, hn::IfThenElse(in_range, a, all(1)));
    const auto shift = hn::ShiftRight<23>(bits - hn::BitCast(ints, all(std::numbers::sqrt2 / 2)));
    const V mantissas = hn::BitCast(D{}, bits - hn::ShiftLeft<23>(shift));
    const V exponents = hn::ConvertTo(D{}, shift);
    const V y = hn::IfThenElseZero(in_range, b);

    const auto power_of = [&](auto part) HWY_ATTR __attribute__((always_inline)) {
      const auto number = [&](double value) HWY_ATTR { return hn::Set(wide, value); };
      const auto m = hn::PromoteTo(wide, part(mantissas));
      const auto z = (m - number(1)) / (m + number(1));
      auto series = number(1.0 / 13);  // ln m = 2 (z + z^3 / 3 + z^5 / 5 + ...)
#pragma GCC unroll 6
      for (const int n : {11, 9, 7, 5, 3, 1}) series = hn::MulAdd(series, z * z, number(1.0 / n));
      const auto log2 = hn::MulAdd(z * number(2 * std::numbers::log2e), series,
                                   hn::PromoteTo(wide, part(exponents)));
      // Beyond these, a float is 0 or infinite.
      const auto power = hn::Clamp(hn::PromoteTo(wide, part(y)) * log2, number(-200), number(200));
      const auto whole = power + number(0x1.8p52);  // Rounded, and in the lowest bits.
      const auto r = (power - (whole - number(0x1.8p52))) * number(std::numbers::ln2);
      series = number(1.0 / 5040);  // e^r = 1 + r + r^2 / 2! + ...
#pragma GCC unroll 7
      for (const int n : {720, 120, 24, 6, 2, 1, 1})
        series = hn::MulAdd(series, r, number(1.0 / n));
      const hn::RebindToSigned<decltype(wide)> longs;
      const auto scaled = hn::BitCast(longs, series) + hn::ShiftLeft<52>(hn::BitCast(longs, whole));
      return hn::DemoteTo(half, hn::BitCast(wide, scaled));
    };
    const V fast = hn::Combine(D{}, power_of([&](V v) HWY_ATTR { return hn::UpperHalf(half, v); }),
                               power_of([&](V v) HWY_ATTR { return hn::LowerHalf(half, v); }));
    return patched<libm_pow>(a, b, fast, in_range);
  }
#endif

  static V div_trunc(V a, V b, V, V) {
    std::array<S, kMaxLanes> rounded;
    store(a / b, rounded.data());
    return hn::Trunc(load(rounded.data()));
  }

  // math::div_floor, bit for bit. While the quotient is small, a fused multiply-add gives fmod's
  // exact remainder, unless the division rounded up to a whole number, which turns its sign.
  static V div_floor(V a, V b, V, V) {
    using Limits = std::numeric_limits<T>;
    const V zero = all(0);
    const V exact = a / b;
    const auto in_range = hn::And(hn::Abs(exact) < all(1 / Limits::epsilon()),
                                  hn::And(hn::Abs(b) > all(2 * Limits::min() / Limits::epsilon()),
                                          hn::Abs(b) < all(Limits::max())));
    V times = hn::Trunc(hn::Abs(exact));
    times = times - hn::IfThenElseZero(hn::NegMulAdd(times, hn::Abs(b), hn::Abs(a)) < zero, all(1));
    const V remainder = hn::CopySign(hn::NegMulAdd(times, hn::Abs(b), hn::Abs(a)), a);
    const auto opposed = hn::AndNot(remainder == zero, hn::Xor(b < zero, remainder < zero));
    const V quotient = (a - remainder) / b - hn::IfThenElseZero(opposed, all(1));
    const V whole = hn::Floor(quotient);
    const V nearest = whole + hn::IfThenElseZero(quotient - whole > all(T{0.5}), all(1));
    const V fast = hn::IfThenElse(quotient == zero, hn::CopySign(zero, exact), nearest);
    return patched<math::div_floor<T>>(a, b, fast, in_range);
  }
  // NOLINTEND(readability-named-parameter)

  // Element i draws from positions kDraws * i and up of the sequence, whatever thread makes it.
  template <std::size_t kDraws, V (*kDistribution)(V, V, const Block&)>
  static void random_loop(const Block& block) noexcept {
    if (block.rows > 1) return row_by_row(random_loop<kDraws, kDistribution>, block);
    constexpr std::size_t kBatch = std::max<std::size_t>(64, kMaxLanes);
    const D d;
    const std::uint64_t seed = block.parameters->seed;
    std::array<std::array<T, kBatch>, kDraws> draws;
    for (std::size_t done = 0; done < block.count; done += kBatch) {
      const std::uint64_t first = block.first + done;
      for (std::size_t draw = 0; draw < kDraws; ++draw) {
        // random_bits() would take a third multiplication for each.
        std::uint64_t state = math::random_state(seed, first * kDraws + draw);
        for (std::size_t i = 0; i < kBatch; ++i, state += kDraws * math::kRandomStep)
          draws[draw][i] = math::unit_interval<T>(math::mixed(state));
      }
      for (std::size_t i = 0; i < kBatch; i += hn::Lanes(d)) {
        T* const u = &draws.front()[i];
        hn::StoreU(kDistribution(hn::LoadU(d, u), hn::LoadU(d, &draws.back()[i]), block), d, u);
      }
      std::memcpy(static_cast<T*>(block.out) + done, draws.front().data(),
                  std::min(kBatch, block.count - done) * sizeof(T));
    }
  }

  static V uniform(V u, V /*the same*/, const Block& block) {
    const V low = parameter(block, 0);
    return hn::Min(low + u * (parameter(block, 1) - low), parameter(block, 2));
  }

  // The Box-Muller transform.
  static V normal(V u, V v, const Block& block) {
    const V radius = hn::Sqrt(all(-2) * hn::Log(D{}, all(1) - u));
    const V standard = radius * hn::Cos(D{}, all(2 * std::numbers::pi_v<T>) * v);
    return parameter(block, 0) + parameter(block, 1) * standard;
  }

  static Kernel find(Formula formula) {
    switch (formula) {
      case Formula::kAdd: return loop<2, add>;
      case Formula::kSub: return loop<2, sub>;
      case Formula::kAddScaled: return loop<2, add_scaled>;
      case Formula::kSubScaled: return loop<2, sub_scaled>;
      case Formula::kMul: return loop<2, mul>;
      case Formula::kDiv: return loop<2, div>;
      case Formula::kSqrt: return loop<1, sqrt>;
      case Formula::kRsqrt: return loop<1, rsqrt>;
      case Formula::kExp: return loop<1, exp>;
      case Formula::kLog: return loop<1, log>;
      case Formula::kSquare: return loop<1, square>;
      case Formula::kCube: return loop<1, cube>;
      case Formula::kReciprocal: return loop<1, reciprocal>;
      case Formula::kInverseSquare: return loop<1, inverse_square>;
      case Formula::kMax: return loop<2, max>;
      case Formula::kMin: return loop<2, min>;
      case Formula::kClamp: return loop<3, clamp>;
      case Formula::kLerp: return loop<3, lerp>;
      case Formula::kAddcmul: return loop<3, addcmul>;
      case Formula::kAddcdiv: return loop<3, addcdiv>;
      default: break;
    }
    if constexpr (HWY_NATIVE_FMA != 0) {
      if (formula == Formula::kDivTrunc) return loop<2, div_trunc>;
      if (formula == Formula::kDivFloor) return loop<2, div_floor>;
    } else {
      if (formula == Formula::kDivTrunc)
        return per_element<S, 2>([](T a, T b) { return math::div_trunc_as<S>(a, b); });
      if (formula == Formula::kDivFloor)
        return per_element<S, 2>([](T a, T b) { return math::div_floor(a, b); });
    }
#if HWY_TARGET != HWY_SCALAR && HWY_HAVE_FLOAT64
    if constexpr (std::is_same_v<S, float> && HWY_NATIVE_FMA != 0) {
      if (formula == Formula::kPow) return loop<2, pow_by_doubles>;
    }
#endif
    if constexpr (std::is_same_v<S, T>) {
      switch (formula) {
        case Formula::kNeg: return loop<1, neg>;
        case Formula::kAbs: return loop<1, abs>;
        case Formula::kPow: return per_element<S, 2>([](T a, T b) { return std::pow(a, b); });
        case Formula::kUniform: return random_loop<1, uniform>;
        case Formula::kNormal: return random_loop<2, normal>;
        default: return nullptr;
      }
    } else {
      using Bits = std::uint16_t;
      switch (formula) {
        case Formula::kNeg: return per_element<Bits, 1>([](Bits a) { return a ^ 0x8000; });
        case Formula::kAbs: return per_element<Bits, 1>([](Bits a) { return a & 0x7FFF; });
        case Formula::kPow: return loop<2, pow>;
        default: return nullptr;
      }
    }
  }

  static Kernel find_singles(Formula formula) {
    switch (formula) {
      case Formula::kAdd: return loop<2, add, 1>;
      case Formula::kSub: return loop<2, sub, 1>;
      case Formula::kMul: return loop<2, mul, 1>;
      case Formula::kDiv: return loop<2, div, 1>;
      case Formula::kMax: return loop<2, max, 1>;
      case Formula::kMin: return loop<2, min, 1>;
      case Formula::kClamp: return loop<3, clamp, 2>;
      case Formula::kLerp: return loop<3, lerp, 1>;
      default: return nullptr;
    }
  }
};

}  // namespace

Kernel float_kernel(Formula formula, DType dtype) {
  if (dtype == DType::kFloat32) return Kernels<float>::find(formula);
  return dtype == DType::kFloat64 ? Kernels<double>::find(formula) : nullptr;
}

Kernel half_kernel(Formula formula, DType dtype) {
  return dtype == DType::kFloat16 ? Kernels<Float16>::find(formula)
                                  : Kernels<BFloat16>::find(formula);
}

Kernel float_singles_kernel(Formula formula, DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return Kernels<Float16>::find_singles(formula);
    case DType::kBFloat16: return Kernels<BFloat16>::find_singles(formula);
    case DType::kFloat32: return Kernels<float>::find_singles(formula);
    case DType::kFloat64: return Kernels<double>::find_singles(formula);
    default: return nullptr;
  }
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(float_kernel);
HWY_EXPORT(half_kernel);
HWY_EXPORT(float_singles_kernel);

Kernel find_half_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(half_kernel)(formula, dtype);
}

Kernel find_float_singles_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(float_singles_kernel)(formula, dtype);
}

Kernel find_float_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(float_kernel)(formula, dtype);
}

}  // namespace tensord::ops
#endif
