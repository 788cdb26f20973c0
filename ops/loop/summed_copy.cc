#include "ops/loop/summed_copy.h"

#include <array>
#include <bit>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/loop/summed_copy.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/cache_control.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tensord::ops::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

enum class Output { kNone, kCached, kStreamed };

template <Output kOutput>
std::uint64_t sum_words(std::byte* to, std::span<const std::byte> from) {
  constexpr std::size_t kWords = kSummedBytes / sizeof(std::uint64_t);
  const hn::CappedTag<std::uint64_t, kWords> tag;
  const auto* const in = reinterpret_cast<const std::uint64_t*>(from.data());
  auto* const out = reinterpret_cast<std::uint64_t*>(to);
  alignas(kSummedBytes) std::array<std::uint64_t, kWords> sums{};
  alignas(kSummedBytes) std::array<std::uint64_t, kWords> sums_of_sums{};
  for (std::size_t at = 0; at < from.size() / sizeof *in; at += kWords) {
    for (std::size_t i = 0; i < kWords; i += hn::Lanes(tag)) {
      const auto words = hn::Load(tag, in + at + i);
      if constexpr (kOutput == Output::kCached) hn::Store(words, tag, out + at + i);
      if constexpr (kOutput == Output::kStreamed) hn::Stream(words, tag, out + at + i);
      const auto sum = hn::Add(hn::Load(tag, &sums[i]), words);
      hn::Store(sum, tag, &sums[i]);
      hn::Store(hn::Add(hn::Load(tag, &sums_of_sums[i]), sum), tag, &sums_of_sums[i]);
    }
  }
  if constexpr (kOutput == Output::kStreamed) hwy::FlushStream();
  std::uint64_t folded = 0;
  for (std::size_t i = 0; i < kWords; ++i)
    folded = std::rotl(folded, 7) ^ (sums[i] + std::rotl(sums_of_sums[i], 32));
  return folded;
}

std::uint64_t summed_copy(std::byte* to, std::span<const std::byte> from, Stores stores) {
  if (to == nullptr) return sum_words<Output::kNone>(to, from);
  return stores == Stores::kCached ? sum_words<Output::kCached>(to, from)
                                   : sum_words<Output::kStreamed>(to, from);
}

}  // namespace tensord::ops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord::ops {

HWY_EXPORT(summed_copy);

std::uint64_t copy_and_sum(std::byte* to, std::span<const std::byte> from, Stores stores) noexcept {
  return HWY_DYNAMIC_DISPATCH(summed_copy)(to, from, stores);
}

std::uint64_t sum_of(std::span<const std::byte> bytes) noexcept {
  return copy_and_sum(nullptr, bytes, Stores::kCached);
}

}  // namespace tensord::ops
#endif
