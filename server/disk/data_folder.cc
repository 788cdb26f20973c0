#include "server/disk/data_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "core/names.h"
#include "os/atomic_file.h"
#include "os/file_lock.h"
#include "os/random.h"
#include "server/host/log.h"

namespace tensord::server {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEnding = ".bundle";

void sync_folder(const std::string& path) {
  // Some file systems have nothing to sync, and say so.
  if (fsync(open_file(path, O_RDONLY | O_DIRECTORY).get()) != 0 && errno != EINVAL)
    fail_os("cannot sync ", quote(path));
}

void make_folder(const fs::path& path) {
  if (access(path.c_str(), F_OK) == 0 || !path.has_relative_path()) return;
  make_folder(path.parent_path());
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST)
    fail_os("cannot create ", quote(path.native()));
  if (access(path.parent_path().c_str(), R_OK) == 0) sync_folder(path.parent_path());
}

// On the folder itself, which works on a read-only disk too. That can only be a shared lock, so
// each daemon takes one and then looks for others. One that was killed may take a moment to let go.
Fd lock_folder(const std::string& path) {
  using namespace std::chrono_literals;
  for (const Deadline deadline(2s); !deadline.expired();) {
    if (Fd folder = open_file(path, O_RDONLY | O_DIRECTORY);
        try_lock_byte(folder.get(), 0, Sharing::kShared) && !is_byte_locked(folder.get(), 0))
      return folder;
    std::this_thread::sleep_for(1ms * (10 + random_u64() % 10));
  }
  fail(ErrorCode::kUnavailable, "another daemon has it; give each its own --data-dir");
}

bool leads_to(const std::string& path, const Fd& file) {
  struct stat there {};
  const struct stat ours = stat_file(file.get());
  return stat(path.c_str(), &there) == 0 && there.st_dev == ours.st_dev &&
         there.st_ino == ours.st_ino;
}

}  // namespace

// The start is for people. The hash tells apart the names that it does not.
std::string DataFolder::path_of(std::string_view name) const {
  constexpr std::size_t kLongestStart = 64;
  std::string start(name.substr(0, kLongestStart));
  std::ranges::replace_if(
      start, [](unsigned char c) { return c > 127 || isalnum(c) == 0; }, '_');
  return fs::path(path()) / str_cat(start, "-", format_hex(stable_hash(name)), kEnding);
}

DataFolder::Survey DataFolder::survey() {
  Survey survey;
  if (path().empty()) return survey;
  if (options_.is_default && access(path().c_str(), F_OK) != 0) return survey;
  try {
    claim();
  } catch (const Error& error) {
    if (!options_.is_default) throw;
    log_line(LogLevel::kError, error.what(), "; nothing is served from there");
    return survey;
  }
  // All at once, since setting a file aside changes the folder.
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(path()), {})) {
    if (file.filename().native().starts_with(AtomicFile::kTemporaryPrefix)) unlink(file.c_str());
    if (file.extension() == kEnding) add_file(file, survey);
  }
  return survey;
}

void DataFolder::add_file(const std::string& file, Survey& survey) {
  try {
    StoredBundle bundle = read_head(open_file(file, O_RDONLY | O_NONBLOCK).get());
    check_name(bundle.name);
    if (file != path_of(bundle.name))
      fail_invalid("it has ", quote(bundle.name), ", so it must be ", quote(path_of(bundle.name)));
    survey.bundles.push_back(std::move(bundle));
    return;
  } catch (const DamagedFile& error) {
    set_aside(file, str_cat("is damaged: ", error.what()));
  } catch (const Error& error) {
    log_line(LogLevel::kError, "cannot serve ", quote(file), ": ", error.what());
  }
  survey.had_others = true;
}

void DataFolder::claim() {
  if (path().empty()) {
    fail(ErrorCode::kUnsupported,
         "persist needs a daemon that was started with --data-dir, and this one has none");
  }
  const MutexLock lock(mutex_);
  if (lock_ && leads_to(path(), lock_)) return;
  lock_ = with_context("cannot use the data folder " + quote(path()), [this] {
    make_folder(path());
    return lock_folder(path());
  });
  was_claimed_ = true;
}

void DataFolder::sync() const { sync_folder(path()); }

std::string DataFolder::set_aside(const std::string& file, std::string_view why) {
  const std::string aside = str_cat(file, ".aside-", format_hex(random_u64()));
  const std::string outcome = rename(file.c_str(), aside.c_str()) == 0
                                  ? "it is set aside as " + quote(aside)
                                  : os_error(errno, "cannot set it aside").what();
  std::string report = str_cat(quote(file), " ", why, "; ", outcome);
  log_line(LogLevel::kError, report);
  ++set_aside_count_;
  return report;
}

}  // namespace tensord::server
