// Descriptors, and whole reads and writes on them.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "os/deadline.h"

namespace tensord {

// Owns a descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) noexcept : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const noexcept { return fd_; }
  int release() noexcept { return std::exchange(fd_, -1); }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Always close-on-exec.
Fd open_file(const std::string& path, int flags, mode_t mode = 0600);

// A path that leads to the same file, even if that has no name.
std::string path_to(int fd);

struct stat stat_file(int fd);

// Returns fewer bytes than asked for only at the end of the file.
std::size_t read_at(int fd, std::span<std::byte> into, std::uint64_t offset);

// All of a file or a pipe, which may have up to 1 MiB.
std::string read_small_file(const std::string& path);

void write_at(int fd, std::span<const std::byte> bytes, std::uint64_t offset);

// Waits for poll() events, whatever signals arrive. False if the deadline passes first.
bool wait_for_events(int fd, short events, const Deadline& deadline);

template <typename T>
std::span<const std::byte> bytes_of(const T& value) noexcept {
  return std::as_bytes(std::span(&value, 1));
}

template <typename T>
std::span<std::byte> writable_bytes_of(T& value) noexcept {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace tensord
