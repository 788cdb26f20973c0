#include "server/catalog/catalog_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "core/fail.h"
#include "core/layout.h"
#include "os/crash_point.h"
#include "os/socket.h"
#include "server/host/log.h"

namespace tensord::server {
namespace {

constexpr std::uint64_t kCatalogPageBytes = 1024;
constexpr off_t kLogBytes = 1 << 20;  // Twice what it reaches between two checkpoints.
constexpr std::uint64_t kReserveStep = 64 << 10;

// The log is kept short because it takes room on the tmpfs, and pages small because each commit
// copies whole ones into it. Syncing a tmpfs would achieve nothing.
constexpr const char* kSettings = R"(
  PRAGMA page_size = 1024;
  PRAGMA journal_mode = WAL;
  PRAGMA synchronous = OFF;
  PRAGMA secure_delete = OFF;
  PRAGMA wal_autocheckpoint = 500;
)";

// Best effort. SQLite has no locks on this file, so closing it releases none.
void preallocate_log(const std::string& path) {
  const Fd log(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (log) fallocate(log.get(), FALLOC_FL_KEEP_SIZE, 0, kLogBytes);
}

// Enough to delete every name. A deletion adds rows to two tables that stop growing at a few MiB,
// and lists the pages that it frees in the log.
std::uint64_t reserve_for(std::uint64_t database_bytes) {
  constexpr std::uint64_t kMostHistory = 5 << 20;
  return round_up(4 * kReserveStep + std::min(database_bytes, kMostHistory) + database_bytes / 128,
                  kReserveStep);
}

void rename_file(const std::string& from, const std::string& to) {
  if (rename(from.c_str(), to.c_str()) != 0) fail_os("cannot rename ", from);
}

}  // namespace

Progress progress_of(const Snapshot& snapshot) {
  Progress progress;
  for (const Change& change : snapshot.changes)
    progress.revision = std::max(progress.revision, change.revision);
  for (const auto& [name, entry] : snapshot.entries) {
    progress.revision = std::max(progress.revision, entry.revision);
    progress.entry_sum += entry.revision;
  }
  return progress;
}

Progress read_progress(const std::string& path) {
  const Fd file(::open((path + "-progress").c_str(), O_RDONLY | O_CLOEXEC));
  Progress progress;
  return file && read_at(file.get(), writable_bytes_of(progress), 0) == sizeof progress
             ? progress
             : Progress();
}

void adopt_copy(const std::string& path) {
  unlink((path + "-copy").c_str());
  if (access((path + "-next").c_str(), F_OK) != 0) return;
  unlink((path + "-wal").c_str());
  crash_point("a catalog's log is removed");
  rename_file(path + "-next", path);
}

CatalogFile::CatalogFile(std::string path, const Change& prepare) : path_(std::move(path)) {
  remove(prepare);
  thread_ = alarm_.start([this] { maintain(); });
  maintain();
}

CatalogFile::~CatalogFile() {
  thread_ = {};
  maintain();
  const MutexLock lock(mutex_);
  if (database_ && !last_failure_.empty()) database_->leave_files_on_close();
  database_.reset();
  fill_reserve(reserve_bytes_ + kLogBytes);  // Closing has removed the log, and given up its room.
}

// It gives back little at first, since whoever has filled the tmpfs may take what we do not use.
template <typename Body>
void CatalogFile::using_reserve(const Body& body) {
  for (std::uint64_t step = kReserveStep;; step *= 2) {
    try {
      return body();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory || reserve_bytes_ == 0) throw;
    }
    trim_reserve(reserve_bytes_ - std::min(step, reserve_bytes_));
    try {
      // The log then starts again from its beginning.
      if (database_) database_->execute("PRAGMA wal_checkpoint");
    } catch (const Error&) {  // It grows instead.
    }
  }
}

void CatalogFile::add(std::uint64_t bytes, const Change& change) {
  const MutexLock lock(mutex_);
  check_in_place();
  // A large row is in the log and in the database at once. If it got no further than the log, its
  // next attempts would take all the room that deletions make.
  std::error_code unknown;
  if (!fill_reserve(reserve_for(database_bytes_ + bytes)) ||
      (bytes > kReserveStep &&
       std::filesystem::space(path_, unknown).available < 2 * bytes + bytes / 16)) {
    fail(ErrorCode::kOutOfMemory, "there is no room for its record in ", path_,
         "; delete tensors or enlarge that file system (Docker: --shm-size)");
  }
  transact(change);
  database_bytes_ += bytes;
}

void CatalogFile::remove(const Change& change) {
  const MutexLock lock(mutex_);
  check_in_place();
  using_reserve([&]() TENSORD_REQUIRES(mutex_) { transact(change); });
}

void CatalogFile::acknowledge(const Progress& progress) {
  const MutexLock lock(mutex_);
  progress_ = progress;
  // One that lags behind does no harm.
  [[maybe_unused]] const auto written = pwrite(progress_file_.get(), &progress, sizeof progress, 0);
}

CatalogFile::Sighting CatalogFile::look_at(const std::string& path) noexcept {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? Sighting{status.st_ino, status.st_size} : Sighting();
}

void CatalogFile::open() {
  adopt_copy(path_);
  open_side_files();
  auto database = std::make_unique<sqlite::Database>(path_);
  database->execute(kSettings);
  database_bytes_ = database->query_integer("PRAGMA page_count") * kCatalogPageBytes;
  trim_reserve(reserve_for(database_bytes_));
  preallocate_log(log_path_);
  database_ = std::move(database);
  file_ = look_at(path_);
  log_ = look_at(log_path_);
}

void CatalogFile::open_side_files() {
  const auto is_gone = [](const Fd& file) { return !file || stat_file(file.get()).st_nlink == 0; };
  if (is_gone(reserve_file_)) {
    reserve_file_ = open_file(path_ + "-reserve", O_RDWR | O_CREAT);
    reserve_bytes_ = static_cast<std::uint64_t>(stat_file(reserve_file_.get()).st_size);
  }
  if (is_gone(progress_file_)) {
    progress_file_ = open_file(path_ + "-progress", O_RDWR | O_CREAT);
    if (progress_.revision != 0) write_at(progress_file_.get(), bytes_of(progress_), 0);
  }
}

// SQLite goes on working in files that have been removed, so it can still copy them.
void CatalogFile::check_in_place() {
  if (!database_) return using_reserve([this]() TENSORD_REQUIRES(mutex_) { open(); });
  const Sighting file = look_at(path_);
  const Sighting log = look_at(log_path_);
  if (file.inode == file_.inode && file.size >= file_.size && log.inode == log_.inode &&
      log.size >= log_.size) {
    file_ = file;
    log_ = log;
    return;
  }
  if (file.inode != 0 && file.inode != file_.inode) {
    fail(ErrorCode::kUnavailable, "another file has taken the place of the catalog ", path_,
         "; remove that, or restart the daemon to serve it");
  }
  try {
    make_private_directory(std::filesystem::path(path_).parent_path());
    using_reserve([this]() TENSORD_REQUIRES(mutex_) { replace_by_copy(); });
  } catch (const Error& error) {
    fail(error.code(), "the catalog ", path_,
         " was removed or cut short, and cannot be put back: ", error.what());
  }
  log_line(LogLevel::kWarning, "put back the catalog ", path_, ", which was removed or cut short");
}

void CatalogFile::transact(const Change& change) {
  database_->run("BEGIN");
  try {
    change(*database_);
    database_->run("COMMIT");
  } catch (...) {
    // Some failures roll back by themselves.
    if (database_->in_transaction()) database_->run("ROLLBACK");
    throw;
  }
}

void CatalogFile::replace_by_copy() {
  if (database_) {  // Otherwise an earlier attempt has made it.
    const std::string copy = path_ + "-copy";
    try {
      database_->run("VACUUM INTO CAST(? AS TEXT)", copy);
      sqlite::Database(copy).execute("PRAGMA journal_mode = OFF; PRAGMA journal_mode = WAL");
      crash_point("a catalog is copied");
      rename_file(copy, path_ + "-next");
    } catch (...) {
      unlink(copy.c_str());
      throw;
    }
    crash_point("a catalog's copy is whole");
    database_->leave_files_on_close();
    database_.reset();
  }
  open();
}

// A copy is made only of less than it frees, so deletions pay for it.
void CatalogFile::shrink() {
  const std::uint64_t free = database_->query_integer("PRAGMA freelist_count") * kCatalogPageBytes;
  database_bytes_ = database_->query_integer("PRAGMA page_count") * kCatalogPageBytes;
  if (free > std::max<std::uint64_t>(database_bytes_ / 2, kLogBytes)) {
    using_reserve([this]() TENSORD_REQUIRES(mutex_) { replace_by_copy(); });
  } else if (log_.size > kLogBytes) {
    log_.size = 0;
    database_->execute("PRAGMA wal_checkpoint(TRUNCATE)");
    preallocate_log(log_path_);
  }
  trim_reserve(reserve_for(database_bytes_));
}

bool CatalogFile::fill_reserve(std::uint64_t bytes) noexcept {
  if (reserve_bytes_ < bytes &&
      posix_fallocate(reserve_file_.get(), 0, static_cast<off_t>(bytes)) == 0)
    reserve_bytes_ = bytes;
  return reserve_bytes_ >= bytes;
}

void CatalogFile::trim_reserve(std::uint64_t bytes) {
  if (reserve_bytes_ <= bytes) return;
  if (ftruncate(reserve_file_.get(), static_cast<off_t>(bytes)) != 0)
    fail_os("cannot shorten ", path_, "-reserve");
  reserve_bytes_ = bytes;
}

void CatalogFile::maintain() noexcept {
  const MutexLock lock(mutex_);
  const Clock::time_point start = Clock::now();
  Clock::duration pause = std::chrono::seconds(1);
  try {
    check_in_place();
    open_side_files();
    shrink();
    last_failure_.clear();
  } catch (const std::exception& error) {
    if (std::exchange(last_failure_, error.what()) != error.what())
      log_line(LogLevel::kError, error.what());
    pause += 10 * (Clock::now() - start);  // Changes wait while we try.
  }
  fill_reserve(reserve_for(database_bytes_));
  alarm_.ring_by(Clock::now() + pause);
}

}  // namespace tensord::server
