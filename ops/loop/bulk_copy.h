// Copies that go past the cache. An ordinary store first reads the line that it is about to
// replace, which is a third of a large copy's traffic. memcpy avoids that too, but only when it
// sees all of a large copy at once, and not a thread's share or one of a model's many tensors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace tensord::ops {

inline constexpr std::size_t kBulkShareBytes = 2 << 20;

// The ranges must be apart. A copy of more than kBulkShareBytes is shared among threads.
void bulk_copy(std::byte* to, std::span<const std::byte> from) noexcept;

// For a gather: fetch the row that is this far ahead. The hardware cannot guess the next row, but
// follows a long one by itself.
inline constexpr std::size_t kRowsAhead = 8;
inline void prefetch_row(const std::byte* row, std::size_t bytes) noexcept {
  constexpr std::size_t kLineBytes = 64;
  for (std::size_t at = 0; at < std::min(bytes, 8 * kLineBytes); at += kLineBytes)
    __builtin_prefetch(row + at);
}

}  // namespace tensord::ops
