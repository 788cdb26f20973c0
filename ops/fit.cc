#include "ops/fit.h"

#include <algorithm>
#include <cmath>

#include "core/cast.h"
#include "core/fail.h"
#include "ops/transfer.h"

namespace tensord::ops {
namespace {

constexpr std::size_t kCachedBytes = 256 << 10;

// Refuses the first element, read as a T, that is not from `least` to `most`.
template <typename T>
void check_within(const View& view, T least, T most, DType dtype) {
  const auto is_outside = [least, most](T value) { return !((value >= least) & (value <= most)); };
  const auto check = [&](const View& chunk, Dims /*start*/) {
    std::optional<PrivateCopy> converted;
    const HostBytes bytes(
        chunk.dtype == dtype_of<T>() ? chunk : converted.emplace(chunk, dtype_of<T>()).view());
    const std::span values(reinterpret_cast<const T*>(bytes.get().data()), numel(chunk.shape));
    int outside = 0;  // A loop that never ends early is vectorized.
    for (const T value : values) outside |= is_outside(value) ? 1 : 0;
    if (outside == 0) return;
    if (const auto found = std::ranges::find_if(values, is_outside); found != values.end())
      fail_invalid("the element ", Scalar(*found), " does not fit in ", dtype);
  };
  for_each_chunk(view, kLargestElement, check,
                 view.accelerator != nullptr ? Accelerator::kLargestTransfer : kCachedBytes);
}

template <typename Float>
void check_truncates(const View& source, DType dtype) {
  const DTypeInfo& info = info_of(dtype);
  const Float end =
      std::ldexp(Float{1}, static_cast<int>(8 * info.size) - (info.is_unsigned ? 0 : 1));
  const Float lowest = info.is_unsigned ? 0 : -end;
  // Fractions up to the next integer on either side truncate into the range.
  check_within(source, std::min(lowest, std::nextafter(lowest - 1, end)),
               std::nextafter(end, lowest), dtype);
}

}  // namespace

void check_magnitude_fits(const Scalar& number, DType dtype) {
  const auto* const integer = std::get_if<std::int64_t>(&number.value());
  if (integer == nullptr || *integer >= 0 || !info_of(dtype).is_unsigned || dtype == DType::kBool)
    return check_fits(number, dtype);
  const std::size_t bits = 8 * element_size(dtype);
  if (bits < 64 && *integer <= -(std::int64_t{1} << bits)) check_fits(number, dtype);
}

void check_floats_fit(const View& source, DType dtype) {
  if (source.dtype == dtype || kind_of(dtype) != Kind::kInteger) return;
  if (source.dtype == DType::kFloat64 || source.dtype == DType::kComplex128) {
    check_truncates<double>(source, dtype);
  } else if (kind_of(source.dtype) >= Kind::kReal) {
    check_truncates<float>(source, dtype);
  }
}

void check_promotes(const Operand& operand, DType promoted) {
  const auto* const view = std::get_if<View>(&operand);
  if (view != nullptr && view->dtype == DType::kUInt64 && promoted == DType::kInt64)
    check_within<std::uint64_t>(*view, 0, INT64_MAX, promoted);
}

}  // namespace tensord::ops
