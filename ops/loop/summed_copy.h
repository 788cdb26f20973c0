// A copy that also gives a checksum of what it has copied, for no more time than the copy alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tensord::ops {

inline constexpr std::size_t kSummedBytes = 64;

enum class Stores { kCached, kPastTheCache };

// Addresses and sizes must be multiples of kSummedBytes. Each byte is read once, so the sum is that
// of the copy even if the source is changing.
std::uint64_t copy_and_sum(std::byte* to, std::span<const std::byte> from, Stores stores) noexcept;

// Orders this thread's stores past the cache before its later ones. Its death does so too.
void finish_streaming() noexcept;

// The same on every processor. It is made of Fletcher's two sums of the 64-bit words.
std::uint64_t sum_of(std::span<const std::byte> bytes) noexcept;

}  // namespace tensord::ops
