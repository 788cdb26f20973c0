#include <functional>

#include "ops/kernels/comparison.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/comparison_kernels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
#include "ops/kernels/half_vectors-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {
namespace {

template <typename T>
HWY_INLINE auto compared_value(Stored<T> element) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return from_bfloat16(element);
  } else {
    return cast<T>(element);
  }
}

template <typename T, typename Holds>
void compare_rows(const Block& block) noexcept {
  if (block.rows > 1) return row_by_row(compare_rows<T, Holds>, block);
  auto* __restrict const out = static_cast<Stored<bool>*>(block.out);
  const auto* const a = static_cast<const Stored<T>*>(block.in[0]);
  const auto* const b = static_cast<const Stored<T>*>(block.in[1]);
  for (std::size_t i = 0, count = block.count; i < count; ++i)
    out[i] = Holds{}(compared_value<T>(a[i]), compared_value<T>(b[i]));
}

}  // namespace

Kernel comparison_kernel(Relation relation, DType dtype) {
  return visit_dtype(dtype, [relation]<typename T>(T) -> Kernel {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, BFloat16>) {
      switch (relation) {
        case Relation::kEqual: return compare_rows<T, std::equal_to<>>;
        case Relation::kUnequal: return compare_rows<T, std::not_equal_to<>>;
        case Relation::kLess: return compare_rows<T, std::less<>>;
        case Relation::kLessOrEqual: return compare_rows<T, std::less_equal<>>;
        default: break;
      }
    }
    return nullptr;
  });
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(comparison_kernel);

Kernel find_comparison_kernel(Relation relation, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(comparison_kernel)(relation, dtype);
}

}  // namespace tensord::ops
#endif
