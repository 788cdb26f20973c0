// The folder of --data-dir. It has one file for each bundle with `persist`, and belongs to the one
// daemon that has a lock on it. A file that cannot be served is never removed or replaced.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "server/disk/bundle_file.h"

namespace tensord::server {

struct DataFolderOptions {
  std::string path{};  // Absolute. Empty if the daemon has none.
  // Nobody has asked for it, so it is made only when it is needed, and the daemon starts without.
  bool is_default = false;
};

// Thread-safe. Its user must keep changes to one name's file apart.
class DataFolder {
 public:
  struct Survey {
    std::vector<StoredBundle> bundles;
    bool had_others = false;  // Files of bundles that cannot be served.
  };

  explicit DataFolder(DataFolderOptions options) : options_(std::move(options)) {}

  const std::string& path() const noexcept { return options_.path; }
  std::string path_of(std::string_view name) const;

  // For a starting daemon. It logs each file that it cannot serve, and sets the damaged ones aside.
  Survey survey();

  // Makes the folder and takes its lock, also if it has been removed since. Throws Unsupported
  // without a path.
  void claim();
  bool was_claimed() const noexcept { return was_claimed_; }

  // Makes renames and removals outlast a power cut.
  void sync() const;

  // Renames a file to a name that no daemon looks at. Logs and returns what it did, and why.
  std::string set_aside(const std::string& file, std::string_view why);
  std::uint64_t set_aside_count() const noexcept { return set_aside_count_; }

 private:
  void add_file(const std::string& file, Survey& survey);

  const DataFolderOptions options_;
  Mutex mutex_;
  Fd lock_ TENSORD_GUARDED_BY(mutex_);
  std::atomic<bool> was_claimed_{false};
  std::atomic<std::uint64_t> set_aside_count_{0};
};

}  // namespace tensord::server
