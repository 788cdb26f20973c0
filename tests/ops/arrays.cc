#include "tests/ops/arrays.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/cast.h"

namespace tensord::test {
namespace {

double random_real(Random& random, Values values) {
  constexpr std::array<double, 14> kSpecial = {
      0.0, -0.0, 1, -1, INFINITY, -INFINITY, NAN, 1e-40, 1e-310, 88.5, -100, 709.5, 65504, 3e38};
  if (values == Values::kAny && pick(random, 0, 7) == 0)
    return kSpecial[random() % kSpecial.size()];
  return std::uniform_real_distribution(0.25, 4.0)(random) * (pick(random, 0, 1) == 0 ? 1 : -1);
}

}  // namespace

std::int64_t pick(Random& random, std::int64_t low, std::int64_t high) {
  return std::uniform_int_distribution(low, high)(random);
}

Shape random_shape(Random& random) {
  Shape shape(pick(random, 0, 4));
  for (std::int64_t room = pick(random, 0, 19) == 0 ? 100'000 : 3000; std::int64_t & size : shape) {
    const std::int64_t longest =
        std::min(room, std::array<std::int64_t, 4>{3, 20, 400, 5000}[pick(random, 0, 3)]);
    size = pick(random, 0, 49) == 0 ? 0 : pick(random, 1, longest);
    room /= std::max<std::int64_t>(size, 1);
  }
  std::shuffle(shape.begin(), shape.end(), random);
  return shape;
}

Shape random_operand_shape(Random& random, Dims shape) {
  if (pick(random, 0, 1) == 0) return {shape.begin(), shape.end()};
  Shape result(shape.begin() + pick(random, 0, std::ssize(shape)), shape.end());
  for (std::int64_t& size : result) size = pick(random, 0, 2) == 0 ? 1 : size;
  return result;
}

Scalar random_value(Random& random, DType dtype, Values values) {
  switch (kind_of(dtype)) {
    case Kind::kBool: return values == Values::kTame || pick(random, 0, 1) == 1;
    case Kind::kReal: return random_real(random, values);
    case Kind::kComplex:
      return std::complex{random_real(random, values), random_real(random, values)};
    case Kind::kInteger: break;
  }
  if (values == Values::kTame) return pick(random, 1, 4);
  const std::int64_t edge =
      static_cast<std::int64_t>(std::uint64_t{1} << (8 * element_size(dtype) - 1));
  return std::array{pick(random, -5, 5), static_cast<std::int64_t>(random()), edge,
                    ~edge}[pick(random, 0, 3)];
}

Array::Array(Random& random, Shape shape, DType dtype, Values values)
    : dtype_(dtype), shape_(std::move(shape)), strides_(shape_.size()) {
  std::vector<std::size_t> order(shape_.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (pick(random, 0, 1) == 0) std::shuffle(order.begin(), order.end(), random);
  const auto width = static_cast<std::int64_t>(element_size(dtype));
  std::int64_t extent = 1;
  std::int64_t offset = pick(random, 0, 3);
  const std::int64_t margin = offset;
  for (const std::size_t d : order) {
    const std::int64_t size = std::max<std::int64_t>(shape_[d], 1);
    const std::int64_t stride = pick(random, 0, 5) == 0 ? extent + pick(random, 1, 2) : extent;
    const bool reversed = pick(random, 0, 9) == 0;
    strides_[d] = reversed ? -stride : stride;
    if (reversed) offset += (size - 1) * stride;
    extent = stride * size;
  }
  byte_offset_ = offset * width;
  memory_.resize((extent + 2 * margin) * width);
  for (std::size_t at = 0; at < memory_.size(); at += width) {
    std::memcpy(&memory_[at], to_element(random_value(random, dtype, values), dtype).bytes.data(),
                width);
  }
}

}  // namespace tensord::test
