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

  // With kUnrounded, the last input is one value of type T, repeated. The tail goes through the
  // same vector code, so that a result never depends on its position.
  template <std::size_t kInputs, V (*kFunction)(V, V, V, V), bool kUnrounded = false>
  static void loop(const Block& block) noexcept {
    constexpr std::size_t kArrays = kUnrounded ? kInputs - 1 : kInputs;
    const std::size_t lanes = hn::Lanes(D{});
    const std::size_t count = block.count;
    const V p = parameter(block, 0);
    const V last = kUnrounded ? all(*static_cast<const T*>(block.in[kArrays])) : p;
    const auto apply = [p, last](V x, V y, V z) HWY_ATTR {
      return kFunction(x, kArrays > 1 ? y : last, kArrays > 2 ? z : last, p);
    };
    auto* const out = static_cast<S*>(block.out);
    const auto* const a = static_cast<const S*>(block.in[0]);
    const auto* const b = kArrays > 1 ? static_cast<const S*>(block.in[1]) : a;
    const auto* const c = kArrays > 2 ? static_cast<const S*>(block.in[2]) : a;
    std::size_t i = 0;
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
    if constexpr (std::is_same_v<S, BFloat16>) {
      for (; i + 2 * lanes <= count; i += 2 * lanes) {
        const Pair x = load_pair(a + i);
        const Pair y = load_pair(b + i);
        const Pair z = load_pair(c + i);
        store_pair({apply(x.even, y.even, z.even), apply(x.odd, y.odd, z.odd)}, out + i);
      }
    }
#endif
    for (; i + lanes <= count; i += lanes)
      store(apply(load(a + i), load(b + i), load(c + i)), out + i);
    if (i == count) return;
    const std::size_t left = count - i;
    store_some(apply(load_some(a + i, left), load_some(b + i, left), load_some(c + i, left)),
               out + i, left);
  }

  static V load_some(const S* from, std::size_t count) {
    std::array<S, kMaxLanes> lanes;
    lanes.fill(S(1));
    std::memcpy(lanes.data(), from, count * sizeof(S));
    return load(lanes.data());
  }

  static void store_some(V vector, S* to, std::size_t count) {
    std::array<S, kMaxLanes> lanes;
    store(vector, lanes.data());
    std::memcpy(to, lanes.data(), count * sizeof(S));
  }

  // Highway's exp and log hold on a range only. Lanes outside it, NaN included, go to libm.
  template <T (*kExact)(T)>
  static V patched(V x, V fast, hn::Mask<D> in_range) {
    const D d;
    if (hn::AllTrue(d, in_range)) [[likely]]
      return fast;
    LaneArray lanes;
    hn::StoreU(x, d, lanes.data());
    for (std::size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = kExact(lanes[i]);
    return hn::IfThenElse(in_range, fast, hn::LoadU(d, lanes.data()));
  }

  static T libm_exp(T x) { return std::exp(x); }
  static T libm_log(T x) { return std::log(x); }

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
    return patched<libm_exp>(a, hn::Exp(D{}, hn::IfThenElseZero(in_range, a)), in_range);
  }

  static V log(V a, V, V, V) {
    using Limits = std::numeric_limits<T>;
    const auto in_range = hn::And(a > all(Limits::min()), a < all(Limits::max()));
    return patched<libm_log>(a, hn::Log(D{}, hn::IfThenElse(in_range, a, all(1))), in_range);
  }
  // NOLINTEND(readability-named-parameter)

  // Element i draws from positions kDraws * i and up of the sequence, whatever thread makes it.
  template <std::size_t kDraws, V (*kDistribution)(V, V, const Block&)>
  static void random_loop(const Block& block) noexcept {
    constexpr std::size_t kBatch = std::max<std::size_t>(64, kMaxLanes);
    const D d;
    const std::uint64_t seed = block.parameters->seed;
    std::array<std::array<T, kBatch>, kDraws> draws;
    for (std::size_t done = 0; done < block.count; done += kBatch) {
      const std::uint64_t first = block.first + done;
      for (std::size_t draw = 0; draw < kDraws; ++draw) {
        for (std::size_t i = 0; i < kBatch; ++i) {
          draws[draw][i] =
              math::unit_interval<T>(math::random_bits(seed, (first + i) * kDraws + draw));
        }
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
      case Formula::kNeg: return loop<1, neg>;
      case Formula::kAbs: return loop<1, abs>;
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
      case Formula::kDivTrunc:
        return per_element<S, 2>([](T a, T b) { return math::div_trunc_as<S>(a, b); });
      case Formula::kDivFloor:
        return per_element<S, 2>([](T a, T b) { return math::div_floor(a, b); });
      case Formula::kPow: return per_element<S, 2>([](T a, T b) { return std::pow(a, b); });
      default: break;
    }
    if constexpr (std::is_same_v<S, T>) {
      if (formula == Formula::kUniform) return random_loop<1, uniform>;
      if (formula == Formula::kNormal) return random_loop<2, normal>;
    }
    return nullptr;
  }

  static Kernel find_unrounded(Formula formula) {
    switch (formula) {
      case Formula::kMul: return loop<2, mul, true>;
      case Formula::kDiv: return loop<2, div, true>;
      case Formula::kLerp: return loop<3, lerp, true>;
      default: return nullptr;
    }
  }
};

}  // namespace

Kernel float_kernel(Formula formula, DType dtype) {
  if (dtype == DType::kFloat32) return Kernels<float>::find(formula);
  return dtype == DType::kFloat64 ? Kernels<double>::find(formula) : nullptr;
}

Kernel half_kernel(Formula formula, DType dtype, bool last_is_unrounded) {
  if (dtype == DType::kFloat16) {
    return last_is_unrounded ? Kernels<Float16>::find_unrounded(formula)
                             : Kernels<Float16>::find(formula);
  }
  return last_is_unrounded ? Kernels<BFloat16>::find_unrounded(formula)
                           : Kernels<BFloat16>::find(formula);
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(float_kernel);
HWY_EXPORT(half_kernel);

Kernel find_half_kernel(Formula formula, DType dtype, bool last_is_unrounded) {
  return HWY_DYNAMIC_DISPATCH(half_kernel)(formula, dtype, last_is_unrounded);
}

Kernel find_float_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(float_kernel)(formula, dtype);
}

}  // namespace tensord::ops
#endif
