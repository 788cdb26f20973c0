#include "os/file.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>

#include "core/fail.h"

namespace tensord {

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
}

Fd open_file(const std::string& path, int flags, mode_t mode) {
  if (path.find('\0') != std::string::npos) fail_invalid("the path ", quote(path), " contains NUL");
  Fd fd(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!fd) fail_os("cannot open ", quote(path));
  return fd;
}

std::string path_to(int fd) { return str_cat("/proc/self/fd/", fd); }

struct stat stat_file(int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0) fail_os("cannot inspect a file");
  return status;
}

std::size_t read_at(int fd, std::span<std::byte> into, std::uint64_t offset) {
  std::size_t done = 0;
  while (done < into.size()) {
    const ssize_t count =
        pread(fd, into.data() + done, into.size() - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_os("cannot read");
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  return done;
}

std::string read_small_file(const std::string& path) {
  constexpr std::size_t kLargest = 1 << 20;
  const Fd fd = open_file(path, O_RDONLY);
  std::array<char, 4096> buffer{};
  for (std::string text; text.size() <= kLargest;) {
    const ssize_t count = read(fd.get(), buffer.data(), buffer.size());
    if (count == 0) return text;
    if (count < 0 && errno != EINTR) fail_os("cannot read ", quote(path));
    if (count > 0) text.append(buffer.data(), static_cast<std::size_t>(count));
  }
  fail_invalid(quote(path), " has more than ", format_bytes(kLargest));
}

void write_at(int fd, std::span<const std::byte> bytes, std::uint64_t offset) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        pwrite(fd, bytes.data() + done, bytes.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) fail_os("cannot write");
    if (count > 0) done += static_cast<std::size_t>(count);
  }
}

bool wait_for_events(int fd, short events, const Deadline& deadline) {
  while (!is_interrupted()) {
    const auto wait = deadline.remaining(kInterruptInterval);
    pollfd watched{fd, events, 0};
    const int ready = poll(
        &watched, 1, static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(wait).count()));
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) fail_os("cannot wait for a descriptor");
    if (deadline.expired()) break;
  }
  return false;
}

}  // namespace tensord
