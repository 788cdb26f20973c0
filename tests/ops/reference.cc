#include "tests/ops/reference.h"

#include <cmath>
#include <stdexcept>

#include "core/cast.h"

namespace tensord::test {
namespace {

__extension__ using Wide = __int128;

// Exactly, in 128 bits. The caller wraps the result.
Wide on_integers(std::string_view op, Wide a, Wide b, Wide c, Wide p) {
  const auto times = [](Wide x, Wide y) -> Wide {
    return static_cast<std::uint64_t>(x) * static_cast<std::uint64_t>(y);
  };
  if (op == "add") return a + times(p, b);
  if (op == "sub") return a - times(p, b);
  if (op == "mul") return times(a, b);
  if (op == "div_trunc") return a / b;
  if (op == "div_floor") return (a - (a % b + b) % b) / b;
  if (op == "neg") return -a;
  if (op == "abs") return a < 0 ? -a : a;
  if (op == "relu") return std::max<Wide>(a, 0);
  if (op == "clamp") return std::min(std::max(a, b), c);
  if (op == "clamp_min") return std::max(a, b);
  if (op == "clamp_max") return std::min(a, b);
  if (op == "addcmul") return a + times(p, times(b, c));
  if (op != "pow") throw std::logic_error("no integer reference");
  if (b < 0) return a == 1 || a == -1 ? (b % 2 == 0 ? 1 : a) : 0;
  Wide power = 1;
  for (int bit = 63; bit >= 0; --bit)
    power = times(times(power, power), (b >> bit & 1) != 0 ? a : 1);
  return power;
}

template <typename T>
T on_floats(std::string_view op, T a, T b, T c, T p) {
  if (op == "add") return p == T{1} ? a + b : a + p * b;
  if (op == "sub") return p == T{1} ? a - b : a - p * b;
  if (op == "mul") return a * b;
  if (op == "div") return a / b;
  if (op == "neg") return -a;
  if (op == "sqrt") return std::sqrt(a);
  if (op == "exp") return std::exp(a);
  if (op == "log") return std::log(a);
  if (op == "pow") return b == T{} ? T{1} : std::pow(a, b);
  if (op == "lerp") return std::abs(c) < 0.5 ? a + c * (b - a) : b - (b - a) * (T{1} - c);
  if (op == "addcmul") return a + p * b * c;
  if (op == "addcdiv") return a + p * b / c;
  if constexpr (!kIsComplex<T>) {
    if (op == "div_trunc") return std::trunc(a / b);
    if (op == "div_floor") return static_cast<T>(std::floor(static_cast<long double>(a) / b));
    if (op == "abs") return std::abs(a);
    if (op == "relu") return a < 0 ? 0 : a;
    if (op == "clamp_min") return std::isnan(b) ? b : std::max(a, b);
    if (op == "clamp_max") return std::isnan(b) ? b : std::min(a, b);
    if (op == "clamp")
      return std::isnan(a) || std::isnan(b) || std::isnan(c) ? NAN : std::min(std::max(a, b), c);
  }
  throw std::logic_error("no floating-point reference");
}

}  // namespace

void for_each_index(Dims shape, const std::function<void(Dims)>& visit) {
  Shape index(shape.size());
  for (std::int64_t left = numel(shape); left > 0; --left) {
    visit(index);
    for (std::size_t d = shape.size(); d-- > 0 && ++index[d] == shape[d];) index[d] = 0;
  }
}

std::byte* element_at(const ops::View& view, Dims index) {
  std::int64_t offset = 0;
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] != 1) offset += index[index.size() - view.shape.size() + d] * view.strides[d];
  }
  return view.data + offset * static_cast<std::int64_t>(element_size(view.dtype));
}

Scalar round_to(const Scalar& value, DType dtype) {
  return load_scalar(to_element(value, dtype).bytes.data(), dtype);
}

Scalar reference(std::string_view op, DType dtype, const Scalar& a, const Scalar& b,
                 const Scalar& c, const Scalar& p) {
  return visit_dtype(dtype, [&]<typename T>(T) -> Scalar {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(on_integers(op, cast<T>(a), cast<T>(b), cast<T>(c), cast<T>(p)));
    } else {
      using Math = std::conditional_t<kIsSmallFloat<T>, float, T>;
      return round_to(on_floats(op, cast<Math>(a), cast<Math>(b), cast<Math>(c), cast<Math>(p)),
                      dtype);
    }
  });
}

}  // namespace tensord::test
