#include "os/atomic_file.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <filesystem>
#include <tuple>

#include "core/fail.h"
#include "os/random.h"

namespace tensord {
namespace {

constexpr const char* kAclAttribute = "system.posix_acl_access";

// All but the owner, since whoever gives a file away may no longer change or link it.
void copy_access(const std::string& path, const struct stat& old, int fd) {
  std::string acl(XATTR_SIZE_MAX, '\0');
  const ssize_t acl_bytes = getxattr(path.c_str(), kAclAttribute, acl.data(), acl.size());
  fremovexattr(fd, kAclAttribute);  // One that the folder gave it.
  const bool same_group =
      stat_file(fd).st_gid == old.st_gid || fchown(fd, static_cast<uid_t>(-1), old.st_gid) == 0;
  mode_t mode = old.st_mode & 0777;
  if (acl_bytes > 0) {
    if (!same_group ||
        fsetxattr(fd, kAclAttribute, acl.data(), static_cast<std::size_t>(acl_bytes), 0) != 0)
      mode &= S_IRWXU;
  } else if (!same_group) {
    // Users move between the group and the others, so both get what both had.
    const mode_t both = mode & (mode >> 3) & S_IRWXO;
    mode = (mode & S_IRWXU) | both << 3 | both;
  }
  fchmod(fd, mode);
}

}  // namespace

AtomicFile::AtomicFile(const std::string& path) {
  std::error_code error;
  const auto target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error || path.empty())
    throw os_error(error ? error.value() : ENOENT, "cannot resolve the path");
  path_ = target;
  folder_ = target.parent_path();
  temporary_ = str_cat(folder_, "/", kTemporaryPrefix, format_hex(random_u64()));

  if (struct stat old{}; stat(path_.c_str(), &old) == 0) {
    if (!S_ISREG(old.st_mode)) fail_invalid(quote(path_), " is not a regular file");
    replaced_ = old;
  }
  const mode_t mode = replaced_ ? 0600 : 0666;
  fd_ = Fd(open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (!fd_) {
    fd_ = Fd(open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
    if (!fd_) fail_os("cannot create a file in ", quote(folder_));
    temporary_exists_ = true;
  }
}

AtomicFile::~AtomicFile() {
  if (temporary_exists_) unlink(temporary_.c_str());
}

std::string AtomicFile::temporary_path() const {
  return temporary_exists_ ? temporary_ : path_to(fd());
}

void AtomicFile::commit() {
  if (replaced_) copy_access(path_, *replaced_, fd());
  if (fsync(fd()) != 0) fail_os("cannot sync the file");
  const auto link_as = [&](const std::string& name) {
    return linkat(AT_FDCWD, temporary_path().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) ==
           0;
  };
  // A link cannot replace a file, so for that it needs a name of its own for an instant.
  if (temporary_exists_ || !link_as(path_)) {
    if (!temporary_exists_ && !link_as(temporary_))
      fail_os("cannot create a file in ", quote(folder_));
    temporary_exists_ = true;
    if (rename(temporary_.c_str(), path_.c_str()) != 0) fail_os("cannot replace ", quote(path_));
    temporary_exists_ = false;
  }
  if (replaced_) std::ignore = fchown(fd(), replaced_->st_uid, static_cast<gid_t>(-1));
  if (const Fd folder{open(folder_.c_str(), O_RDONLY | O_CLOEXEC)}) fsync(folder.get());
}

}  // namespace tensord
