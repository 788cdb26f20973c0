#include "shm/undo/savepoint.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace tensord::shm {
namespace {

// Those of 64 bytes whose bits are set.
void copy_chosen(std::byte* to, const std::byte* from, std::uint64_t bits) noexcept {
  if (bits == UINT64_MAX) return void(std::memcpy(to, from, 64));
  for (; bits != 0; bits &= bits - 1) to[std::countr_zero(bits)] = from[std::countr_zero(bits)];
}

}  // namespace

void Savepoint::save(const ops::Footprint& footprint) {
  if (is_closed_) return;
  std::byte* address = nullptr;
  Page* page = nullptr;
  ops::for_each_run(footprint, 0, [&](std::span<std::byte> run) {
    while (!run.empty()) {
      const std::size_t offset = reinterpret_cast<std::uintptr_t>(run.data()) % kPageBytes;
      if (page == nullptr || address != run.data() - offset) {
        address = run.data() - offset;
        page = &pages_[address];
      }
      const std::size_t lead = offset % kWordBits;
      const std::size_t count = std::min(kWordBits - lead, run.size());
      const std::uint64_t wanted = UINT64_MAX >> (kWordBits - count) << lead;
      std::uint64_t& is_saved = page->is_saved[offset / kWordBits];
      copy_chosen(&page->bytes[offset - lead], run.data() - lead, wanted & ~is_saved);
      is_saved |= wanted;
      run = run.subspan(count);
    }
  });
}

void Savepoint::restore() const noexcept {
  for (const auto& [address, page] : pages_) {
    for (std::size_t offset = 0; offset < kPageBytes; offset += kWordBits)
      copy_chosen(address + offset, &page.bytes[offset], page.is_saved[offset / kWordBits]);
  }
}

void Savepoint::close() noexcept {
  is_closed_ = true;
  pages_.clear();
}

}  // namespace tensord::shm
