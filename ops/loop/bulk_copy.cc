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

// It copies four parts side by side, which keeps more reads in flight than one would.
void stream(std::byte* to, std::span<const std::byte> from) {
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kPage = 4096;
  constexpr std::size_t kParts = 4;
  const hn::CappedTag<std::uint8_t, kLine> tag;
  if (hn::Lanes(tag) <= 16 || from.size() <= 2 * kParts * kPage)
    return void(std::copy(from.begin(), from.end(), to));
  const std::size_t lead = (0 - reinterpret_cast<std::uintptr_t>(to)) % kLine;
  std::copy_n(from.begin(), lead, to);
  const auto* const in = reinterpret_cast<const std::uint8_t*>(&from[lead]);
  auto* const out = reinterpret_cast<std::uint8_t*>(to + lead);

  // A load waits for a recent store to the same place in any page, which makes the copy up to four
  // times slower. So where source and target lie alike in their pages, as large allocations do, the
  // parts must not.
  const std::size_t shift =
      (reinterpret_cast<std::uintptr_t>(in) - reinterpret_cast<std::uintptr_t>(out)) % kPage;
  const bool lie_alike = std::min(shift, kPage - shift) < kPage / kParts / 2;
  const std::size_t part =
      (from.size() - lead) / kParts / kPage * kPage - (lie_alike ? kPage / kParts : 0);
  for (std::size_t column = 0; column < part; column += 2 * kLine) {
    for (std::size_t start = column; start < kParts * part; start += part) {
      for (std::size_t i = start; i < start + 2 * kLine; i += hn::Lanes(tag))
        hn::Stream(hn::LoadU(tag, in + i), tag, out + i);
    }
  }
  hwy::FlushStream();  // Or a lock's release could overtake them.
  const std::size_t done = lead + kParts * part;
  std::copy(from.begin() + static_cast<std::ptrdiff_t>(done), from.end(), to + done);
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(stream);

void bulk_copy(std::byte* to, std::span<const std::byte> from) noexcept {
  constexpr std::size_t kSmallest = 256 << 10;
  if (from.size() < kSmallest) return void(std::copy(from.begin(), from.end(), to));
  const auto work = [&](Tasks& tasks) {
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const std::size_t start = static_cast<std::size_t>(*task) * kBulkShareBytes;
      HWY_DYNAMIC_DISPATCH(stream)
      (to + start, from.subspan(start, std::min(kBulkShareBytes, from.size() - start)));
    }
  };
  parallel_for(static_cast<std::int64_t>((from.size() + kBulkShareBytes - 1) / kBulkShareBytes),
               num_threads(), std::cref(work));
}

}  // namespace tensord::ops
#endif
