#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <span>

namespace tensord {

// Fills the page tables for part of a shared mapping in one call, where the kernel can. The part
// must begin at a page.
inline void prefault_pages(std::span<std::byte> bytes) noexcept {
  constexpr int kPopulateRead = 22;  // Linux 5.14. Older C libraries have no name for it.
  madvise(bytes.data(), bytes.size(), kPopulateRead);
}

}  // namespace tensord
