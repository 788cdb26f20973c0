#include "ops/loop/bulk_copy.h"

#include <algorithm>

#include "ops/loop/thread_pool.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/loop/bulk_copy.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/cache_control.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void stream(std::byte* to, std::span<const std::byte> from) {
  // The hardware prefetches within a page, so several at once keep more reads in flight.
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kPage = 4096;
  constexpr std::size_t kPages = 4;
  const hn::CappedTag<std::uint8_t, kLine> tag;
  const bool is_worth_it = hn::Lanes(tag) > 16;
  std::size_t done =
      is_worth_it ? std::min(from.size(), (0 - reinterpret_cast<std::uintptr_t>(to)) % kLine) : 0;
  std::copy_n(from.begin(), done, to);
  for (; is_worth_it && from.size() - done >= kPages * kPage; done += kPages * kPage) {
    const auto* const in = reinterpret_cast<const std::uint8_t*>(&from[done]);
    auto* const out = reinterpret_cast<std::uint8_t*>(to + done);
    for (std::size_t column = 0; column < kPage; column += 2 * kLine) {
      for (std::size_t start = column; start < kPages * kPage; start += kPage) {
        for (std::size_t i = start; i < start + 2 * kLine; i += hn::Lanes(tag))
          hn::Stream(hn::LoadU(tag, in + i), tag, out + i);
      }
    }
  }
  hwy::FlushStream();  // Or a lock's release could overtake them.
  std::copy(from.begin() + static_cast<std::ptrdiff_t>(done), from.end(), to + done);
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(stream);

void bulk_copy(std::byte* to, std::span<const std::byte> from) noexcept {
  constexpr std::size_t kSmallest = 256 << 10;
  constexpr std::size_t kShare = 2 << 20;
  if (from.size() < kSmallest) return void(std::copy(from.begin(), from.end(), to));
  const auto work = [&](Tasks& tasks) {
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const std::size_t start = static_cast<std::size_t>(*task) * kShare;
      HWY_DYNAMIC_DISPATCH(stream)
      (to + start, from.subspan(start, std::min(kShare, from.size() - start)));
    }
  };
  parallel_for(static_cast<std::int64_t>((from.size() + kShare - 1) / kShare), num_threads(),
               std::cref(work));
}

}  // namespace tensord::ops
#endif
