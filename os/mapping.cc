#include "os/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/fail.h"

namespace tensord {
namespace {

// Reserves `size` bytes of address space that are congruent to `offset` modulo a huge page.
std::byte* reserve_congruent(std::uint64_t offset, std::uint64_t size) {
  void* const room = mmap(nullptr, size + kHugePageBytes, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) fail_os("cannot map ", format_bytes(size));
  const std::size_t lead = (offset - reinterpret_cast<std::uintptr_t>(room)) % kHugePageBytes;
  std::byte* const start = static_cast<std::byte*>(room) + lead;
  if (lead != 0) munmap(room, lead);
  munmap(start + size, kHugePageBytes - lead);
  return start;
}

}  // namespace

std::uint64_t page_bytes() noexcept { return static_cast<std::uint64_t>(getpagesize()); }

Mapping::Mapping(int fd, std::uint64_t offset, std::uint64_t size, MapMode access) : size_(size) {
  std::byte* const place =
      offset + size >= kHugePageBytes ? reserve_congruent(offset, size) : nullptr;
  const int sharing = access == MapMode::kCopyOnWrite ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
  void* const address =
      mmap(place, size, access == MapMode::kReadOnly ? PROT_READ : PROT_READ | PROT_WRITE,
           place != nullptr ? sharing | MAP_FIXED : sharing, fd, static_cast<off_t>(offset));
  if (address == MAP_FAILED) {
    const int number = errno;
    if (place != nullptr) munmap(place, size);
    throw os_error(number, "cannot map " + format_bytes(size));
  }
  data_ = static_cast<std::byte*>(address);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace tensord
