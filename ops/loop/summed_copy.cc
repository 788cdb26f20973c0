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
  const hn::CappedTag<std::uint64_t, kSummedBytes / sizeof(std::uint64_t)> tag;
  const std::size_t lanes = hn::Lanes(tag);
  const auto* const in = reinterpret_cast<const std::uint64_t*>(from.data());
  auto* const out = reinterpret_cast<std::uint64_t*>(to);
  auto sums = hn::Zero(tag);
  auto sums_of_sums = hn::Zero(tag);
  for (std::size_t i = 0; i < from.size() / sizeof *in; i += lanes) {
    const auto words = hn::Load(tag, in + i);
    if constexpr (kOutput == Output::kCached) hn::Store(words, tag, out + i);
    if constexpr (kOutput == Output::kStreamed) hn::Stream(words, tag, out + i);
    sums = hn::Add(sums, words);
    sums_of_sums = hn::Add(sums_of_sums, sums);
  }

  // A word has counted once for each vector from its own on, and must once for each word.
  alignas(kSummedBytes) std::array<std::uint64_t, kSummedBytes / sizeof *in> first;
  alignas(kSummedBytes) std::array<std::uint64_t, kSummedBytes / sizeof *in> second;
  hn::Store(sums, tag, first.data());
  hn::Store(sums_of_sums, tag, second.data());
  std::uint64_t sum = 0;
  std::uint64_t sum_of_sums = 0;
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    sum += first[lane];
    sum_of_sums += lanes * second[lane] - lane * first[lane];
  }
  return sum + std::rotl(sum_of_sums, 32);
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

void finish_streaming() noexcept { hwy::FlushStream(); }

std::uint64_t sum_of(std::span<const std::byte> bytes) noexcept {
  return copy_and_sum(nullptr, bytes, Stores::kCached);
}

}  // namespace tensord::ops
#endif
