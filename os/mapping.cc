#include "os/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "os/file.h"
#include "os/fork.h"
#include "os/prefault.h"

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

// Has a word for each page of this process. It is -1 where there is no such file.
int page_map() {
  static constinit int fd = -1;
  static constinit std::uint32_t generation = 0;
  const std::lock_guard lock(fork_mutex());
  // A child leaves its parent's descriptor alone, since it may have closed it and reused the
  // number.
  if (std::exchange(generation, fork_generation()) != fork_generation())
    fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  return fd;
}

}  // namespace

std::uint64_t page_bytes() noexcept { return static_cast<std::uint64_t>(getpagesize()); }

Mapping::Mapping(int fd, std::uint64_t offset, std::uint64_t size, MapMode access) : size_(size) {
  std::byte* const place = size >= kHugePageBytes ? reserve_congruent(offset, size) : nullptr;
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

void Mapping::prefault() const noexcept { prefault_pages({data_, size_}); }

void Mapping::make_copy_on_write(int fd, std::uint64_t offset) const {
  map_copy_on_write_at({data_, size_}, fd, offset);
}

bool Mapping::allow_writes(bool is_allowed) const noexcept {
  return mprotect(data_, size_, is_allowed ? PROT_READ | PROT_WRITE : PROT_READ) == 0;
}

bool Mapping::has_copies(std::uint64_t offset, std::uint64_t size) const {
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62;
  constexpr std::uint64_t kOfAFile = std::uint64_t{1} << 61;
  const int fd = page_map();
  std::array<std::uint64_t, 2048> buffer;  // NOLINT(*-member-init): it is read into
  const auto start = reinterpret_cast<std::uintptr_t>(data_ + offset);
  std::uint64_t page = start / page_bytes();
  for (std::uint64_t left = (start + size + page_bytes() - 1) / page_bytes() - page; left > 0;) {
    const std::span words = std::span(buffer).first(std::min<std::uint64_t>(left, buffer.size()));
    if (std::cmp_not_equal(
            pread(fd, words.data(), words.size_bytes(), static_cast<off_t>(page * sizeof words[0])),
            words.size_bytes()) ||
        std::ranges::any_of(words, [](std::uint64_t word) {
          return (word & kPresentOrSwapped) != 0 && (word & kOfAFile) == 0;
        }))
      return true;
    page += words.size();
    left -= words.size();
  }
  return false;
}

void map_copy_on_write_at(std::span<std::byte> pages, int fd, std::uint64_t offset) {
  if (mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED, fd, static_cast<off_t>(offset)) == MAP_FAILED)
    fail_os("cannot map ", format_bytes(pages.size()));
}

// Adding 0 is a write that loses no other thread's.
[[gnu::no_sanitize("thread")]] void copy_pages(std::span<std::byte> bytes) noexcept {
  const std::uint64_t page = page_bytes();
  const auto start = reinterpret_cast<std::uintptr_t>(bytes.data());
  for (std::uint64_t at = 0; at < bytes.size(); at += page - (start + at) % page)
    __atomic_fetch_add(reinterpret_cast<volatile std::uint8_t*>(&bytes[at]), 0, __ATOMIC_RELAXED);
}

}  // namespace tensord
