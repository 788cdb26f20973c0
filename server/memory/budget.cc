#include "server/memory/budget.h"

#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "core/fail.h"
#include "core/layout.h"
#include "os/mapping.h"
#include "server/host/instance.h"

namespace tensord::server {
namespace {

constexpr std::uint64_t kCatalogHeadroom = 2 << 20;
constexpr std::uint64_t kDaemonHeadroom = 256 << 20;

struct statvfs tmpfs_status() {
  struct statvfs status {};
  if (statvfs(kShmFolder, &status) != 0) fail_os("cannot inspect ", kShmFolder);
  if (status.f_blocks == 0)
    status.f_blocks = status.f_bavail = kMaxBytes / status.f_frsize;  // Unlimited.
  return status;
}

// A little is kept back, so that the catalog can record the deletions that make room.
std::uint64_t room_in_tmpfs() {
  const struct statvfs tmpfs = tmpfs_status();
  const std::uint64_t available = tmpfs.f_bavail * tmpfs.f_frsize;
  return available - std::min(available, kCatalogHeadroom);
}

// The number that a file begins with, or else `otherwise`.
std::uint64_t number_in(const std::string& path, std::uint64_t otherwise) {
  std::uint64_t number = 0;
  return std::ifstream(path) >> number ? number : otherwise;
}

// The number on the line that begins with the word `key`.
std::optional<std::uint64_t> number_after(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  std::uint64_t number = 0;
  for (std::string word; file >> word >> number; getline(file, word)) {
    if (word == key) return number;
  }
  return std::nullopt;
}

struct Cgroup {
  std::string folder;
  bool is_v2;

  // Above memory.high the kernel stalls the daemon until memory is freed, which tensors are not.
  std::uint64_t limit_bytes() const {
    if (!is_v2) return number_in(folder + "/memory.limit_in_bytes", kMaxBytes);
    return std::min(number_in(folder + "/memory.max", kMaxBytes),
                    number_in(folder + "/memory.high", kMaxBytes));
  }

  // Without the cache of files on disk, which the kernel takes back by itself.
  std::uint64_t used_bytes() const {
    std::uint64_t used =
        number_in(folder + (is_v2 ? "/memory.current" : "/memory.usage_in_bytes"), 0);
    for (const char* list : {"active_file", "inactive_file"}) {
      const std::string key = str_cat(is_v2 ? "" : "total_", list);
      used -= std::min(used, number_after(folder + "/memory.stat", key).value_or(0));
    }
    return used;
  }
};

// Ours and its ancestors. In a container, our own folder may be mounted as the root.
std::vector<Cgroup> memory_cgroups(const std::string& root) {
  std::vector<Cgroup> cgroups;
  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       getline(lines, id, ':') && getline(lines, controllers, ':') && getline(lines, path);) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && controllers.find("memory") == std::string::npos) continue;
    const std::string mount = root + (is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory");
    for (std::filesystem::path folder = path;; folder = folder.parent_path()) {
      cgroups.push_back({mount + folder.string(), is_v2});
      if (!folder.has_relative_path()) break;
    }
  }
  return cgroups;
}

std::uint64_t ram_bytes() {
  return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * page_bytes();
}

}  // namespace

MachineLimits read_machine_limits(const std::string& root) {
  const struct statvfs tmpfs = tmpfs_status();
  std::uint64_t memory = ram_bytes();
  for (const Cgroup& cgroup : memory_cgroups(root)) memory = std::min(memory, cgroup.limit_bytes());
  return {tmpfs.f_blocks * tmpfs.f_frsize, memory};
}

std::int64_t read_slack(const std::string& root) {
  const auto slack_of = [](std::uint64_t limit, std::uint64_t used) {
    return static_cast<std::int64_t>(limit - limit / 10) - static_cast<std::int64_t>(used);
  };
  const TmpfsUsage tmpfs = read_tmpfs_usage();
  std::int64_t slack = slack_of(tmpfs.used_bytes + tmpfs.free_bytes, tmpfs.used_bytes);
  const std::uint64_t ram = ram_bytes();
  if (const auto available_kib = number_after(root + "/proc/meminfo", "MemAvailable:"))
    slack = std::min(slack, slack_of(ram, ram - std::min(ram, *available_kib * 1024)));
  for (const Cgroup& cgroup : memory_cgroups(root)) {
    if (const std::uint64_t limit = cgroup.limit_bytes(); limit < ram)
      slack = std::min(slack, slack_of(limit, cgroup.used_bytes()));
  }
  return slack;
}

std::uint64_t choose_budget(std::optional<std::uint64_t> requested, const MachineLimits& limits) {
  if (!requested) return std::min(limits.tmpfs_bytes, limits.memory_bytes) / 4 * 3;
  return std::min(*requested,
                  limits.memory_bytes - std::min(limits.memory_bytes / 4, kDaemonHeadroom));
}

TmpfsUsage read_tmpfs_usage() {
  const struct statvfs tmpfs = tmpfs_status();
  return {(tmpfs.f_blocks - tmpfs.f_bavail) * tmpfs.f_frsize, tmpfs.f_bavail * tmpfs.f_frsize};
}

std::optional<Budget::Shortage> Budget::try_charge(std::uint64_t bytes) {
  // Less than a page is a name's description, which the catalog has headroom for.
  const std::uint64_t room = bytes < page_bytes() ? bytes : room_in_tmpfs();
  for (std::uint64_t charged = charged_;;) {
    if (const std::uint64_t free = limit_bytes_ - std::min(limit_bytes_, charged); bytes > free)
      return Shortage{str_cat("it needs ", format_bytes(bytes), " but ", format_bytes(free), " of ",
                              format_bytes(limit_bytes_), " is free"),
                      false};
    if (bytes > room)
      return Shortage{str_cat("it needs ", format_bytes(bytes), " but ", format_bytes(room),
                              " is free in ", kShmFolder),
                      true};
    if (charged_.compare_exchange_weak(charged, charged + bytes)) return std::nullopt;
  }
}

std::uint64_t Budget::missing_for(std::uint64_t bytes) const {
  const std::uint64_t needed = charged_ + bytes;
  return std::max(needed - std::min(needed, limit_bytes_),
                  bytes - std::min(bytes, room_in_tmpfs()));
}

}  // namespace tensord::server
