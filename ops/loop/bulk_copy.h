// Copies that go past the cache. An ordinary store first reads the line that it is about to
// replace, which is a third of a large copy's traffic. memcpy avoids that too, but only when it
// sees all of a large copy at once, and not a thread's share or one of a model's many tensors.
#pragma once

#include <cstddef>
#include <span>

namespace tensord::ops {

inline constexpr std::size_t kBulkShareBytes = 2 << 20;

// The ranges must be apart. A copy of more than kBulkShareBytes is shared among threads.
void bulk_copy(std::byte* to, std::span<const std::byte> from) noexcept;

}  // namespace tensord::ops
