// Keeps the files of the data folder up with the bundles that have `persist`.
//
// One thread writes, each name in its turn, and always the name's latest version. A new file takes
// the old one's place by a rename once it is whole and synced, so whatever fails or is killed, the
// last good one stays. A failed write is tried again, at growing intervals.
#pragma once

#include <condition_variable>
#include <map>
#include <set>

#include "server/disk/data_folder.h"
#include "server/names/waiters.h"

namespace tensord::server {

// Thread-safe. Its mutex comes after the registry's, and is never held while the disk works. So the
// calls in the first group may be made under that.
class Disk {
 public:
  struct Figures {
    std::uint64_t bytes = 0;
    std::uint64_t unwritten = 0;  // Names whose present version is not there.
    std::uint64_t writes = 0;
    std::uint64_t failures = 0;
    std::uint64_t set_aside = 0;
  };

  // A file that is gone, or has been set aside. Trying again will not bring it back.
  struct Lost : Error {
    using Error::Error;
  };

  Disk(DataFolderOptions options, const SegmentFiles& files, std::uint64_t store_id);

  DataFolder& folder() noexcept { return folder_; }

  // For a file from DataFolder::survey(), which stands for that version, or for none if it is 0.
  void adopt(const StoredBundle& bundle, std::uint64_t version);

  // The name's present version. It is kept in memory only while it is being written.
  void submit(const std::string& name, const BindingPtr& binding);

  // That of the name's file. The version is 0 if it has none.
  FileHead head_of(std::string_view name);
  std::uint64_t version_of(std::string_view name);

  // Whether the writer has yet to be done with the name, and nothing says that it will fail.
  bool is_on_its_way(std::string_view name);

  // The name and size of the version that is being written, if nothing else keeps it any longer.
  std::optional<std::pair<std::string, std::uint64_t>> kept_by_writer();

  Figures figures();

  // Ends read(), now and from now on.
  void interrupt_reads() noexcept { are_reads_interrupted_ = true; }

  // The rest wait for the disk.

  // Removes the name's file, and forgets the name. If it throws, the file is still there.
  void remove(const std::string& name);

  // Whether the name's file is still as we left it. If not, it will be written again.
  bool confirm(const std::string& name);

  // Returns the version on disk, once that is at least this one. A write that begins after the
  // call, and fails, is thrown.
  std::uint64_t flush(const std::string& name, std::uint64_t version, const Deadline& deadline,
                      const Cancelled& cancelled);

  // The name's file, in new memory. Throws Lost, or what may pass.
  Binding read(const std::string& name, Allocator& allocator);

  // Returns after a write has ended, or after a moment.
  void await_writer(const Deadline& deadline);

  // Returns once each version that is unwritten now has been tried.
  void finish();

 private:
  struct Item {
    bool is_written() const noexcept { return written >= wanted; }

    std::weak_ptr<const Binding> present;
    std::uint64_t wanted = 0;   // Its version.
    std::uint64_t written = 0;  // The version that the file stands for.
    std::optional<FileHead> head;
    std::optional<Clock::time_point> due;  // While it is in the queue.
    // Of the last write, if that failed.
    std::optional<Error> failure;
    Clock::time_point failed_start;
    Clock::duration pause{};
    std::atomic<bool> is_removed{false};
  };
  using ItemPtr = std::shared_ptr<Item>;  // A name that comes back gets a new one.

  ItemPtr find(std::string_view name) const TENSORD_REQUIRES(mutex_);
  const ItemPtr& find_or_add(const std::string& name) TENSORD_REQUIRES(mutex_);
  void schedule(const std::string& name, Item& item, Clock::time_point time)
      TENSORD_REQUIRES(mutex_);
  void write_next();
  void write(const std::string& name, Item& item, const Binding& binding);
  void note_failure(const std::string& name, Item& item, const Error& error,
                    Clock::time_point start) TENSORD_REQUIRES(mutex_);
  bool is_in_place(const std::string& name, const FileHead& head) const;

  DataFolder folder_;
  const SegmentFiles& files_;
  const std::uint64_t store_id_;
  std::atomic<bool> are_reads_interrupted_{false};

  // Held while a file gets or loses its name, and until its Item says so. It comes first.
  Mutex placing_mutex_;

  Mutex mutex_;
  std::condition_variable write_ended_;
  std::map<std::string, ItemPtr, std::less<>> items_ TENSORD_GUARDED_BY(mutex_);
  std::set<std::pair<Clock::time_point, std::string>> queue_ TENSORD_GUARDED_BY(mutex_);
  std::pair<std::string, BindingPtr> writing_ TENSORD_GUARDED_BY(mutex_);
  std::uint64_t write_count_ TENSORD_GUARDED_BY(mutex_) = 0;
  std::uint64_t failure_count_ TENSORD_GUARDED_BY(mutex_) = 0;
  Alarm alarm_;
  std::jthread thread_;
};

}  // namespace tensord::server
