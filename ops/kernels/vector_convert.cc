// Conversions between float32 and the half-precision types.
#include "core/cast.h"
#include "ops/kernels/convert.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/vector_convert.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>
#include "ops/kernels/half_vectors-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {

namespace {

template <typename To, typename From>
void convert(void* to, const void* from, std::size_t count) noexcept {
  auto* const out = static_cast<To*>(to);
  const auto* const in = static_cast<const From*>(from);
  const std::size_t lanes = hn::Lanes(DFloat{});
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) store(load(in + i), out + i);
  for (; i < count; ++i) out[i] = cast<To>(in[i]);
}

template <typename T>
constexpr bool kHasVectors = std::is_same_v<T, float> || (kIsSmallFloat<T> && sizeof(T) == 2);

}  // namespace

Converter vector_converter(DType to, DType from) {
  return visit_dtype(to, [from]<typename To>(To) {
    return visit_dtype(from, []<typename From>(From) -> Converter {
      if constexpr (kHasVectors<To> && kHasVectors<From>) return convert<To, From>;
      return nullptr;
    });
  });
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(vector_converter);

Converter find_vector_converter(DType to, DType from) {
  return HWY_DYNAMIC_DISPATCH(vector_converter)(to, from);
}

}  // namespace tensord::ops
#endif
