// The files of a catalog, whatever its tables: keeping them in place, small, and writable when the
// tmpfs is full. Beside the database at PATH and SQLite's log at PATH-wal, there are:
//
//   PATH-progress  a Progress, which shows the next daemon whether the log has lost its end
//   PATH-reserve   room that is given back when a removal needs it
//   PATH-copy      a copy that is being written, to shrink the database or to put it back
//   PATH-next      that copy once it is whole. From then on it is the catalog
#pragma once

#include <functional>
#include <optional>

#include "os/file.h"
#include "server/catalog/records.h"
#include "server/catalog/sqlite.h"
#include "server/host/mutex.h"
#include "server/memory/alarm.h"

namespace tensord::server {

// How far the names have come.
struct Progress {
  std::uint64_t revision = 0;
  std::uint64_t entry_sum = 0;  // Of the entries' revisions.
};

Progress progress_of(const Snapshot& snapshot);

// What was last acknowledged to clients. Zeros if that is unknown.
Progress read_progress(const std::string& path);

// Completes the replacement by a copy, if a daemon died in one. Call it before reading the catalog.
void adopt_copy(const std::string& path);

// Thread-safe.
class CatalogFile {
 public:
  // It runs in a transaction, perhaps several times.
  using Change = std::function<void(sqlite::Database&)>;

  CatalogFile(std::string path, const Change& prepare);
  CatalogFile(const CatalogFile&) = delete;
  CatalogFile& operator=(const CatalogFile&) = delete;
  ~CatalogFile();

  // Both throw if the next daemon would not find the change. add() is for rows of about that many
  // bytes, and never uses the reserve.
  void add(std::uint64_t bytes, const Change& change);
  void remove(const Change& change);

  // After a change, and before any client hears of it.
  void acknowledge(const Progress& progress);

 private:
  // A file as we last saw it. Only we may make it shorter.
  struct Sighting {
    ino_t inode = 0;  // 0 if it is missing.
    off_t size = 0;
  };

  static Sighting look_at(const std::string& path) noexcept;

  void open() TENSORD_REQUIRES(mutex_);
  void open_side_files() TENSORD_REQUIRES(mutex_);
  void check_in_place() TENSORD_REQUIRES(mutex_);
  void transact(const Change& change) TENSORD_REQUIRES(mutex_);
  void replace_by_copy() TENSORD_REQUIRES(mutex_);
  void shrink() TENSORD_REQUIRES(mutex_);
  bool fill_reserve(std::uint64_t bytes) noexcept TENSORD_REQUIRES(mutex_);
  void trim_reserve(std::uint64_t bytes) TENSORD_REQUIRES(mutex_);
  template <typename Body>
  void using_reserve(const Body& body) TENSORD_REQUIRES(mutex_);
  void maintain() noexcept;

  const std::string path_;
  const std::string log_path_ = path_ + "-wal";
  Mutex mutex_;
  std::unique_ptr<sqlite::Database> database_ TENSORD_GUARDED_BY(mutex_);  // Null until opened.
  Sighting file_ TENSORD_GUARDED_BY(mutex_);
  Sighting log_ TENSORD_GUARDED_BY(mutex_);
  std::uint64_t database_bytes_ TENSORD_GUARDED_BY(mutex_) = 0;  // An estimate.
  Progress progress_ TENSORD_GUARDED_BY(mutex_);
  Fd progress_file_ TENSORD_GUARDED_BY(mutex_);
  Fd reserve_file_ TENSORD_GUARDED_BY(mutex_);
  std::uint64_t reserve_bytes_ TENSORD_GUARDED_BY(mutex_) = 0;
  std::string last_failure_ TENSORD_GUARDED_BY(mutex_);  // So that the log has it only once.
  Alarm alarm_;
  std::jthread thread_;
};

}  // namespace tensord::server
