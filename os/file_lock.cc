#include "os/file_lock.h"

#include <fcntl.h>

#include "core/fail.h"

namespace tensord {
namespace {

struct flock byte_range(std::uint64_t offset, short type) noexcept {
  struct flock range {};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(offset);
  range.l_len = 1;
  return range;
}

}  // namespace

bool try_lock_byte(int fd, std::uint64_t offset, Sharing sharing) {
  struct flock range = byte_range(offset, sharing == Sharing::kShared ? F_RDLCK : F_WRLCK);
  if (fcntl(fd, F_OFD_SETLK, &range) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) fail_os("cannot lock a file");
  return false;
}

void unlock_byte(int fd, std::uint64_t offset) noexcept {
  struct flock range = byte_range(offset, F_UNLCK);
  fcntl(fd, F_OFD_SETLK, &range);
}

bool is_byte_locked(int fd, std::uint64_t offset) noexcept {
  struct flock range = byte_range(offset, F_WRLCK);
  return fcntl(fd, F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

std::vector<std::uint64_t> locked_bytes(int fd, std::uint64_t begin, std::uint64_t end) {
  std::vector<std::uint64_t> bytes;
  // The kernel reports any one lock in a range, which leaves the parts on either side to search.
  for (std::vector<std::pair<std::uint64_t, std::uint64_t>> parts = {{begin, end}};
       !parts.empty();) {
    const auto [low, high] = parts.back();
    parts.pop_back();
    struct flock range = byte_range(low, F_WRLCK);
    range.l_len = static_cast<off_t>(high - low);
    if (low >= high || fcntl(fd, F_OFD_GETLK, &range) != 0 || range.l_type == F_UNLCK) continue;
    bytes.push_back(std::max(low, static_cast<std::uint64_t>(range.l_start)));
    parts.emplace_back(low, range.l_start);
    if (range.l_len != 0)
      parts.emplace_back(static_cast<std::uint64_t>(range.l_start) + range.l_len, high);
  }
  return bytes;
}

}  // namespace tensord
