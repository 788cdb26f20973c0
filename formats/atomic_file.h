#pragma once

#include <string>

#include "core/file.h"

namespace tensord::formats {

// A file that replaces `path` whole or not at all. Where the file system allows, it has no name
// until commit(), so even a killed writer leaves nothing behind.
class AtomicFile {
 public:
  // A symbolic link is followed, and an existing file's permissions are kept.
  explicit AtomicFile(const std::string& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int fd() const noexcept { return fd_.get(); }

  // Syncs, then renames.
  void commit();

 private:
  std::string path_;
  std::string folder_;
  std::string temporary_;
  bool temporary_exists_ = false;
  Fd fd_;
};

}  // namespace tensord::formats
