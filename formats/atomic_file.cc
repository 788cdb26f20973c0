#include "formats/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "core/fail.h"
#include "os/random.h"

namespace tensord::formats {

AtomicFile::AtomicFile(const std::string& path, Written written) {
  std::error_code error;
  const auto target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error || path.empty())
    throw os_error(error ? error.value() : ENOENT, "cannot resolve the path");
  path_ = target;
  folder_ = target.parent_path();
  temporary_ = str_cat(folder_, "/.tensord-", format_hex(random_u64()));

  struct stat old {};
  const bool replaces = stat(path_.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) fail_invalid(quote(path_), " is not a regular file");
  if (written == Written::kByDescriptor)
    fd_ = Fd(open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (!fd_) {
    fd_ = Fd(open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
    if (!fd_) fail_os("cannot create a file in ", quote(folder_));
    temporary_exists_ = true;
  }
  if (replaces) mode_ = old.st_mode & 0777;
  if (mode_) fchmod(fd_.get(), *mode_ | S_IRUSR | S_IWUSR);
}

AtomicFile::~AtomicFile() {
  if (temporary_exists_) unlink(temporary_.c_str());
}

void AtomicFile::commit() {
  if (mode_) fchmod(fd_.get(), *mode_);
  if (fsync(fd_.get()) != 0) fail_os("cannot sync the file");
  if (!temporary_exists_) {
    const std::string self = str_cat("/proc/self/fd/", fd_.get());
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_os("cannot create a file in ", quote(folder_));
    }
    temporary_exists_ = true;
  }
  if (rename(temporary_.c_str(), path_.c_str()) != 0) fail_os("cannot replace ", quote(path_));
  temporary_exists_ = false;
  if (const Fd folder{open(folder_.c_str(), O_RDONLY | O_CLOEXEC)}) fsync(folder.get());
}

}  // namespace tensord::formats
