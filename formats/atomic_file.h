#pragma once

#include <optional>
#include <string>

#include "os/file.h"

namespace tensord::formats {

// A file that replaces `path` whole or not at all.
class AtomicFile {
 public:
  enum class Written {
    // Where the file system allows, it then has no name until commit(), so even a killed writer
    // leaves nothing behind.
    kByDescriptor,
    kByPath,  // For a library that insists on opening it.
  };

  // A symbolic link is followed, and an existing file's permissions are kept.
  AtomicFile(const std::string& path, Written written);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int fd() const noexcept { return fd_.get(); }
  const std::string& temporary_path() const noexcept { return temporary_; }

  // Syncs, then renames.
  void commit();

 private:
  std::string path_;
  std::string folder_;
  std::string temporary_;
  bool temporary_exists_ = false;
  std::optional<mode_t> mode_;
  Fd fd_;
};

}  // namespace tensord::formats
