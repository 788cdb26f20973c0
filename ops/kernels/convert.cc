#include "ops/kernels/convert.h"

#include <algorithm>

namespace tensord::ops {
namespace {

template <typename To, typename From>
void convert(void* to, const void* from, std::size_t count) noexcept {
  auto* __restrict const out = static_cast<To*>(to);
  const auto* __restrict const in = static_cast<const Stored<From>*>(from);
  for (std::size_t i = 0; i < count; ++i) out[i] = cast<To>(cast<From>(in[i]));
}

// cast() takes a narrow float by way of float32, and each half of that way has vector code.
[[gnu::noinline]] void convert_through_float(DType to, DType from, void* out, const void* in,
                                             std::size_t count) noexcept {
  const Converter widen = find_converter(DType::kFloat32, from);
  const Converter narrow = find_converter(to, DType::kFloat32);
  alignas(64) std::array<float, 512> floats;
  for (std::size_t done = 0; done < count; done += floats.size()) {
    const std::size_t part = std::min(floats.size(), count - done);
    widen(floats.data(), static_cast<const std::byte*>(in) + done * element_size(from), part);
    narrow(static_cast<std::byte*>(out) + done * element_size(to), floats.data(), part);
  }
}

template <typename To, typename From>
Converter converter() {
  if constexpr (kIsSmallFloat<To> || kIsSmallFloat<From>) {
    return [](void* to, const void* from, std::size_t count) noexcept {
      convert_through_float(dtype_of<To>(), dtype_of<From>(), to, from, count);
    };
  } else {
    return convert<To, From>;
  }
}

}  // namespace

Converter find_converter(DType to, DType from) {
  if (to == from) return nullptr;
  if (const Converter vector = find_vector_converter(to, from)) return vector;
  return visit_dtype(to, [from]<typename To>(To) {
    return visit_dtype(from, []<typename From>(From) { return converter<To, From>(); });
  });
}

}  // namespace tensord::ops
