#include "ops/kernels/convert.h"

#include "core/cast.h"

namespace tensord::ops {
namespace {

template <typename To, typename From>
void convert(void* to, const void* from, std::size_t count) noexcept {
  auto* __restrict const out = static_cast<To*>(to);
  const auto* __restrict const in = static_cast<const Stored<From>*>(from);
  for (std::size_t i = 0; i < count; ++i) out[i] = cast<To>(cast<From>(in[i]));
}

}  // namespace

Converter find_converter(DType to, DType from) {
  if (to == from) return nullptr;
  if (const Converter vector = find_vector_converter(to, from)) return vector;
  return visit_dtype(to, [from]<typename To>(To) {
    return visit_dtype(from, []<typename From>(From) -> Converter { return convert<To, From>; });
  });
}

}  // namespace tensord::ops
