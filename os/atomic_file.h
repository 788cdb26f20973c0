#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "os/file.h"

namespace tensord {

// A file that replaces `path` whole or not at all. Where the file system allows, it has no name
// until commit(), so even a killed writer leaves nothing behind.
class AtomicFile {
 public:
  // How the name begins that it has before it is in place, if any.
  static constexpr std::string_view kTemporaryPrefix = ".tensord-";

  // A symbolic link is followed.
  explicit AtomicFile(const std::string& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int fd() const noexcept { return fd_.get(); }

  // For a library that insists on opening it. Valid in this process until commit().
  std::string temporary_path() const;

  // Syncs, then renames. A file that is replaced hands on its owner, group, mode and ACL. Where we
  // may not set those, the new one is open to no more users than it was, besides ourselves.
  void commit();

 private:
  std::string path_;
  std::string folder_;
  std::string temporary_;
  bool temporary_exists_ = false;
  std::optional<struct stat> replaced_;
  Fd fd_;
};

}  // namespace tensord
