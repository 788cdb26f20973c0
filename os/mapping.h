#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace tensord {

enum class MapMode { kReadOnly, kReadWrite, kCopyOnWrite };

inline constexpr std::uint64_t kHugePageBytes = std::uint64_t{2} << 20;

std::uint64_t page_bytes() noexcept;

// Owns a mapping of part of a file. It keeps the open file description alive, and with it
// any OFD lock, after the descriptor is closed.
class Mapping {
 public:
  Mapping() = default;
  // A large mapping is placed so that the file's huge pages can be mapped as such.
  Mapping(int fd, std::uint64_t offset, std::uint64_t size, MapMode access);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }

  // Fills the page tables in one call, where the kernel can.
  void prefault() const noexcept;

  // Makes later writes private, at the same address. The arguments are the constructor's.
  void make_copy_on_write(int fd, std::uint64_t offset) const;

  // For a copy-on-write mapping. False if the kernel refuses.
  bool allow_writes(bool is_allowed) const noexcept;

  // For a copy-on-write mapping: false if every page with one of those bytes is known to follow the
  // file still.
  bool has_copies(std::uint64_t offset, std::uint64_t size) const;

  // For a mapping that a forked child did not inherit: the address may be someone else's by now.
  void forget() noexcept { data_ = nullptr; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

// Puts a copy-on-write mapping in the place of whole pages that show the file from `offset` on.
void map_copy_on_write_at(std::span<std::byte> pages, int fd, std::uint64_t offset);

// Makes these bytes of a copy-on-write mapping stop following its file. Other threads may be
// reading and writing them.
void copy_pages(std::span<std::byte> bytes) noexcept;

}  // namespace tensord
