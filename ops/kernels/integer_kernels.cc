// Kernels for integers and bool, and those that only move bytes.
#include <algorithm>

#include "ops/kernels/formulas.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/integer_kernels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
#include "ops/kernels/element_loop-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {
namespace {

template <typename T>
void masked_fill(const Block& block) noexcept {
  if (block.rows > 1) return row_by_row(masked_fill<T>, block);
  auto* const out = static_cast<T*>(block.out);
  const auto* const in = static_cast<const T*>(block.in[0]);
  const auto* const mask = static_cast<const Stored<bool>*>(block.in[1]);
  const T value = block.parameters->values[0].as<T>();
  for (std::size_t i = 0, count = block.count; i < count; ++i) {
    const T kept = in[i];
    out[i] = mask[i] != 0 ? value : kept;
  }
}

template <typename T>
void fill(const Block& block) noexcept {
  if (block.rows > 1) return row_by_row(fill<T>, block);
  std::fill_n(static_cast<T*>(block.out), block.count, block.parameters->values[0].as<T>());
}

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128 && HWY_HAVE_FLOAT64

// No CPU divides vectors of integers, so those within 2^50 are divided as doubles. A quotient that
// is not whole is at least 1 / b from a whole number, and is rounded by less than a quarter of
// that.
template <bool kFloors>
void divide_int64(const Block& block) noexcept {
  if (block.rows > 1) return row_by_row(divide_int64<kFloors>, block);
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<std::int64_t> d;
  const hn::ScalableTag<double> real;
  auto* const out = static_cast<std::int64_t*>(block.out);
  const auto* const a = static_cast<const std::int64_t*>(block.in[0]);
  const auto* const b = static_cast<const std::int64_t*>(block.in[1]);
  const auto one_by_one = [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i)
      out[i] = kFloors ? math::div_floor(a[i], b[i]) : math::div_trunc(a[i], b[i]);
  };
  // Around this double, the last place is worth 1. So adding it converts exactly, either way.
  const auto bias = hn::Set(real, 0x1.8p52);
  const auto bias_bits = hn::BitCast(d, bias);
  const auto limit = hn::Set(d, std::int64_t{1} << 50);
  const auto high_bits = hn::Set(d, -(std::int64_t{1} << 51));
  const std::size_t count = block.count;
  std::size_t i = 0;
  for (const std::size_t lanes = hn::Lanes(d); i + lanes <= count; i += lanes) {
    const auto x = hn::LoadU(d, a + i);
    const auto y = hn::LoadU(d, b + i);
    if (hn::AllTrue(d, hn::And(hn::Or(x + limit, y + limit), high_bits) == hn::Zero(d))) {
      const auto quotient =
          (hn::BitCast(real, x + bias_bits) - bias) / (hn::BitCast(real, y + bias_bits) - bias);
      const auto whole = kFloors ? hn::Floor(quotient) : hn::Trunc(quotient);
      hn::StoreU(hn::BitCast(d, whole + bias) - bias_bits, d, out + i);
    } else {
      one_by_one(i, i + lanes);
    }
  }
  one_by_one(i, count);
}

#endif

// Sums and products wrap alike with and without a sign, so T is unsigned.
template <typename T>
Kernel wrapping_singles_kernel(Formula formula) {
  switch (formula) {
    case Formula::kAdd: return per_element<T, 2, 1>([](T a, T b) { return math::add(a, b); });
    case Formula::kSub: return per_element<T, 2, 1>([](T a, T b) { return math::sub(a, b); });
    case Formula::kMul: return per_element<T, 2, 1>([](T a, T b) { return math::mul(a, b); });
    default: return nullptr;
  }
}

}  // namespace

Kernel integer_singles_kernel(Formula formula, DType dtype) {
  return visit_dtype(dtype, [formula]<typename T>(T) -> Kernel {
    if constexpr (kKindOf<T> == Kind::kInteger) {
      if (formula == Formula::kMax)
        return per_element<T, 2, 1>([](T a, T b) { return std::max(a, b); });
      if (formula == Formula::kClamp)
        return per_element<T, 3, 2>([](T a, T b, T c) { return std::min(std::max(a, b), c); });
      return wrapping_singles_kernel<std::make_unsigned_t<T>>(formula);
    } else {
      return nullptr;
    }
  });
}

std::size_t bytes_in_a_vector() { return hwy::HWY_NAMESPACE::Lanes(HWY_FULL(std::uint8_t)()); }

Kernel integer_kernel(Formula formula, DType dtype) {
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128 && HWY_HAVE_FLOAT64
  if (dtype == DType::kInt64 && formula == Formula::kDivFloor) return divide_int64<true>;
  if (dtype == DType::kInt64 && formula == Formula::kDivTrunc) return divide_int64<false>;
#endif
  return visit_dtype(dtype, [formula]<typename T>(T) -> Kernel {
    if constexpr (std::is_same_v<T, bool>) {
      return formulas::boolean<Stored<bool>, Kernel>(formula, PerElement<Stored<bool>>());
    } else if constexpr (std::is_integral_v<T>) {
      return formulas::integer<T, Kernel>(formula, PerElement<T>());
    } else {
      return nullptr;
    }
  });
}

Kernel masked_fill_kernel(std::size_t element_bytes) {
  return visit_width(element_bytes, []<typename T>(T) -> Kernel { return masked_fill<T>; });
}

Kernel fill_kernel(std::size_t element_bytes) {
  return visit_width(element_bytes, []<typename T>(T) -> Kernel { return fill<T>; });
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(integer_kernel);
HWY_EXPORT(masked_fill_kernel);
HWY_EXPORT(fill_kernel);
HWY_EXPORT(integer_singles_kernel);
HWY_EXPORT(bytes_in_a_vector);

void row_by_row(Kernel kernel, const Block& block) noexcept {
  Block row = block;
  row.rows = 1;
  for (std::int64_t left = block.rows; left > 0; --left, row.skip_row()) kernel(row);
}

std::int64_t vector_bytes() noexcept {
  // Without vectors a call for each row is still slow.
  return std::max<std::int64_t>(32, HWY_DYNAMIC_DISPATCH(bytes_in_a_vector)());
}

Kernel find_integer_singles_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(integer_singles_kernel)(formula, dtype);
}

Kernel find_integer_kernel(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(integer_kernel)(formula, dtype);
}

Kernel find_masked_fill_kernel(std::size_t element_bytes) {
  return HWY_DYNAMIC_DISPATCH(masked_fill_kernel)(element_bytes);
}

Kernel find_fill_kernel(std::size_t element_bytes) {
  return HWY_DYNAMIC_DISPATCH(fill_kernel)(element_bytes);
}

}  // namespace tensord::ops
#endif
