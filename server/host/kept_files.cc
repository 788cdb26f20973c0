#include "server/host/kept_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "core/fail.h"
#include "os/file_lock.h"
#include "server/host/descriptors.h"
#include "server/host/log.h"
#include "shm/segment.h"

namespace tensord::server {
namespace {

// The kernel grants a write lease only to a file's sole description. A mapping counts as one, even
// if it was made by name, which no lock of ours would show.
bool is_sole_description(const Fd& file) {
  if (fcntl(file.get(), F_SETLEASE, F_WRLCK) != 0) {
    if (errno != EAGAIN) fail_os("cannot learn whether it is in use");
    return false;
  }
  fcntl(file.get(), F_SETLEASE, F_UNLCK);
  return true;
}

}  // namespace

void KeptFiles::keep(Id id, int fd) {
  const std::size_t most = descriptor_shares().kept_files;
  const MutexLock lock(mutex_);
  if (Fd file(files_.size() < most ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : -1); file) {
    files_[id] = std::make_shared<Kept>(Kept{std::move(file)});
  } else if (!std::exchange(has_warned_, true)) {
    log_line(LogLevel::kWarning, "has descriptors for only ", files_.size(),
             " segments, and would lose any other that is removed, as by logind at logout; raise "
             "its descriptor limit (ulimit -n)");
  }
}

void KeptFiles::forget(Id id) noexcept {
  std::shared_ptr<Kept> kept;  // Closing it can free gigabytes, so that comes after the unlock.
  const MutexLock lock(mutex_);
  kept = find(id);
  files_.erase(id);
}

bool KeptFiles::has(Id id) noexcept {
  const MutexLock lock(mutex_);
  return files_.contains(id);
}

std::shared_ptr<const Fd> KeptFiles::borrow(Id id) {
  const MutexLock lock(mutex_);
  const std::shared_ptr<Kept> kept = find(id);
  return {kept, kept ? &kept->file : nullptr};
}

Fd KeptFiles::reopen(Id id) {
  const MutexLock lock(mutex_);
  const std::shared_ptr<Kept> kept = find(id);
  if (!kept) return {};
  ++kept->times_reopened;
  Fd fd = open_file(path_to(kept->file.get()), O_RDWR);
  try_lock_byte(fd.get(), shm::kHoldsAllByte, Sharing::kShared);
  return fd;
}

std::vector<KeptFiles::Id> KeptFiles::removed() {
  std::vector<Id> ids;
  {
    const MutexLock lock(mutex_);
    ids.reserve(files_.size());
    for (const auto& [id, kept] : files_) ids.push_back(id);
  }
  std::erase_if(ids, [this](Id id) {
    const MutexLock lock(mutex_);
    const std::shared_ptr<Kept> kept = find(id);
    return !kept || stat_file(kept->file.get()).st_nlink > 0;
  });
  return ids;
}

bool KeptFiles::put_back(Id id, const std::string& path, const std::function<bool(int)>& shut_out,
                         const std::function<void(int from, int to)>& copy) {
  const auto is_unused = [&](const Fd& file) {
    return is_sole_description(file) || shut_out(file.get());
  };
  std::shared_ptr<Kept> original;
  std::uint64_t times_reopened = 0;
  {
    const MutexLock lock(mutex_);
    original = find(id);
    if (!original || !is_unused(original->file)) return false;
    times_reopened = original->times_reopened;
  }
  const auto twin = std::make_shared<Kept>(
      Kept{open_file(std::filesystem::path(path).parent_path(), O_TMPFILE | O_RDWR)});
  copy(original->file.get(), twin->file.get());

  const MutexLock lock(mutex_);
  if (find(id) != original || original->times_reopened != times_reopened ||
      !is_unused(original->file))
    return false;
  const std::string source = path_to(twin->file.get());
  if (linkat(AT_FDCWD, source.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) != 0)
    fail_os("cannot name the copy");
  files_[id] = twin;
  return true;
}

std::shared_ptr<KeptFiles::Kept> KeptFiles::find(Id id) {
  const auto found = files_.find(id);
  return found != files_.end() ? found->second : nullptr;
}

}  // namespace tensord::server
