#include "ops/fit.h"

#include <algorithm>
#include <cmath>

#include "core/cast.h"
#include "core/fail.h"
#include "ops/loop/thread_pool.h"
#include "ops/loop/tile_plan.h"
#include "ops/transfer.h"

namespace tensord::ops {
namespace {

// Converts a few at a time, if they are not of that dtype already.
bool run_is_within(const std::byte* values, std::int64_t count, DType from, DType dtype,
                   const Element& least, const Element& most) noexcept {
  const RangeTest test = find_range_test(dtype);
  const Converter convert = find_converter(dtype, from);
  const bool same_bits = kind_of(from) == Kind::kInteger && kind_of(dtype) == Kind::kInteger &&
                         element_size(from) == element_size(dtype);
  if (convert == nullptr || same_bits) return test(values, count, least, most);
  alignas(kCacheLine) std::array<std::byte, kBlockBytes> converted;
  const std::int64_t most_at_once = kBlockBytes / element_size(dtype);
  for (std::int64_t done = 0; done < count; done += most_at_once) {
    const std::int64_t part = std::min(most_at_once, count - done);
    convert(converted.data(), values + done * element_size(from), part);
    if (!test(converted.data(), part, least, most)) return false;
  }
  return true;
}

// Cuts a view into chunks that are worth a copy into the host's memory, unless it needs no copy.
void for_each_run(const View& view, const std::function<void(const View&)>& visit) {
  if (view.accelerator == nullptr && is_contiguous(view.shape, view.strides)) return visit(view);
  for_each_chunk(
      view, kLargestElement, [&](const View& chunk, Dims /*start*/) { visit(chunk); },
      view.accelerator != nullptr ? Accelerator::kLargestTransfer : kTileBytes);
}

// Refuses the first element, read as a T, that is not from `least` to `most`.
template <typename T>
void check_within(const View& view, T least, T most, DType dtype) {
  if (all_within(view, dtype_of<T>(), least, most)) return;
  const auto check = [&](const View& chunk, Dims /*start*/) {
    const PrivateCopy converted(chunk, dtype_of<T>());
    const std::span values(reinterpret_cast<const T*>(converted.view().data), numel(chunk.shape));
    for (const T value : values) {
      if (!(value >= least && value <= most))
        fail_invalid("the element ", Scalar(value), " does not fit in ", dtype);
    }
  };
  for_each_chunk(view, kLargestElement, check);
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

bool all_within(const View& view, DType dtype, const Scalar& least, const Scalar& most) {
  const Element low = to_element(least, dtype);
  const Element high = to_element(most, dtype);
  std::atomic<bool> within = true;
  for_each_run(view, [&](const View& run) {
    const HostBytes bytes(run);
    const std::int64_t size = std::ssize(bytes.get());
    const auto test = [&](std::int64_t start, std::int64_t end) {
      const std::int64_t count = (end - start) / element_size(run.dtype);
      if (!run_is_within(bytes.get().data() + start, count, run.dtype, dtype, low, high))
        within = false;
    };
    if (size < kParallelBytes) return test(0, size);
    const auto work = [&](Tasks& tasks) {
      while (const std::optional<std::int64_t> task = tasks.next())
        test(*task * kTileBytes, std::min((*task + 1) * kTileBytes, size));
    };
    parallel_for(ceil_div(size, kTileBytes), num_threads(), std::cref(work));
  });
  return within;
}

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

void convert_faithfully(std::byte* to, DType dtype, std::span<const std::byte> from, DType source) {
  const DType wide = widest_like(source);
  const Converter widen = find_converter(wide, source);
  const Converter convert = find_converter(dtype, source);
  alignas(kCacheLine) std::array<std::byte, kBlockBytes> widened;
  while (!from.empty()) {
    const std::size_t count =
        std::min(from.size() / element_size(source), widened.size() / element_size(wide));
    if (widen != nullptr) widen(widened.data(), from.data(), count);
    check_all_stay({widen != nullptr ? widened.data() : from.data(), count * element_size(wide)},
                   wide, dtype);
    convert(to, from.data(), count);
    to += count * element_size(dtype);
    from = from.subspan(count * element_size(source));
  }
}

}  // namespace tensord::ops
