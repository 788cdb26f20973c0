#include "server/disk/disk.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "os/atomic_file.h"
#include "os/crash_point.h"
#include "server/host/log.h"

namespace tensord::server {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kFirstPause = 1s;
constexpr Clock::duration kLongestPause = 30s;

bool is_there(const std::string& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0;
}

}  // namespace

Disk::Disk(DataFolderOptions options, const SegmentFiles& files, std::uint64_t store_id)
    : folder_(std::move(options)), files_(files), store_id_(store_id) {
  thread_ = alarm_.start([this] { write_next(); });
}

void Disk::adopt(const StoredBundle& bundle, std::uint64_t version) {
  const MutexLock lock(mutex_);
  Item& item = *find_or_add(bundle.name);
  item.head = bundle.head;
  item.wanted = item.written = version;
}

void Disk::submit(const std::string& name, const BindingPtr& binding) {
  const MutexLock lock(mutex_);
  Item& item = *find_or_add(name);
  item.present = binding;
  item.wanted = binding->record.revision;
  if (!item.is_written()) schedule(name, item, Clock::now() + item.pause);
}

FileHead Disk::head_of(std::string_view name) {
  const MutexLock lock(mutex_);
  const ItemPtr item = find(name);
  return item ? item->head.value_or(FileHead()) : FileHead();
}

std::uint64_t Disk::version_of(std::string_view name) {
  const MutexLock lock(mutex_);
  const ItemPtr item = find(name);
  return item ? item->written : 0;
}

bool Disk::is_on_its_way(std::string_view name) {
  const MutexLock lock(mutex_);
  const ItemPtr item = find(name);
  const bool is_with_writer = writing_.second && writing_.first == name;
  return item && !item->failure && (!item->is_written() || is_with_writer);
}

std::optional<std::pair<std::string, std::uint64_t>> Disk::kept_by_writer() {
  const MutexLock lock(mutex_);
  const auto& [name, binding] = writing_;
  if (binding.use_count() != 1) return std::nullopt;
  return std::pair(name, shm::file_bytes(binding->lease.record().header));
}

Disk::Figures Disk::figures() {
  const MutexLock lock(mutex_);
  Figures figures{0, 0, write_count_, failure_count_, folder_.set_aside_count()};
  for (const auto& [name, item] : items_) {
    figures.bytes += item->head ? item->head->file_bytes() : 0;
    figures.unwritten += item->is_written() ? 0 : 1;
  }
  return figures;
}

void Disk::remove(const std::string& name) {
  const std::string path = folder_.path_of(name);
  Fd blocks;  // Freeing them may take long, and happens when this is closed.
  const MutexLock placing(placing_mutex_);
  bool was_removed = false;
  if (head_of(name).version != 0) {
    blocks = Fd(open(path.c_str(), O_PATH | O_CLOEXEC));
    if (unlink(path.c_str()) == 0) {
      crash_point("a bundle's file is removed");
      was_removed = true;
    } else if (const int error = errno; is_there(path)) {
      throw os_error(error, "cannot remove " + quote(path));
    }
  }
  try {
    if (was_removed) folder_.sync();
  } catch (const Error& error) {
    log_line(LogLevel::kError, quote(name), " may come back after a power cut: ", error.what());
  }
  const MutexLock lock(mutex_);
  const ItemPtr item = find(name);
  if (!item) return;
  item->is_removed = true;
  if (item->due) queue_.erase({*item->due, name});
  items_.erase(name);
  write_ended_.notify_all();
}

bool Disk::confirm(const std::string& name) {
  const MutexLock placing(placing_mutex_);
  const FileHead head = head_of(name);
  if (head.version == 0) return false;
  if (is_in_place(name, head)) return true;
  log_line(LogLevel::kWarning, quote(folder_.path_of(name)), " was removed or changed");
  const MutexLock lock(mutex_);
  Item& item = *find(name);
  item.head.reset();
  item.written = 0;
  schedule(name, item, Clock::now());
  return false;
}

std::uint64_t Disk::flush(const std::string& name, std::uint64_t version, const Deadline& deadline,
                          const Cancelled& cancelled) {
  const Clock::time_point start = Clock::now();
  if (const std::uint64_t written = version_of(name); written >= version && confirm(name))
    return written;
  MutexLock lock(mutex_);
  const ItemPtr item = find(name);
  while (item && !item->is_removed) {
    if (item->written >= version) return item->written;
    if (item->failure && (item->failed_start >= start || deadline.expired()))
      throw Error(*item->failure);
    if (item->present.expired()) fail(ErrorCode::kUnavailable, "its file was removed or changed");
    if (cancelled()) throw Interrupted();
    if (deadline.expired()) fail(ErrorCode::kTimeout, "version ", version, " is not on disk yet");
    if (item->due) schedule(name, *item, Clock::now());
    write_ended_.wait_for(lock, deadline.remaining(kInterruptInterval));
  }
  fail(ErrorCode::kNotFound, "it was deleted meanwhile, or published without persist");
}

Binding Disk::read(const std::string& name, Allocator& allocator) {
  const std::string path = folder_.path_of(name);
  const FileHead head = head_of(name);
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && errno == ENOENT) throw Lost(ErrorCode::kUnavailable, quote(path) + " was removed");
  if (!file) fail_os("cannot open ", quote(path));
  try {
    if (read_head(file.get()).head.checksum != head.checksum) {
      fail(ErrorCode::kUnavailable, "another file has taken the place of ", quote(path),
           "; restart the daemon to serve that");
    }
    return read_bundle(file.get(), head, allocator, files_, [this] {
      crash_point("a piece of a bundle is read back");
      if (are_reads_interrupted_) throw Interrupted();
    });
  } catch (const DamagedFile& error) {
    const MutexLock placing(placing_mutex_);
    if (head_of(name).checksum != head.checksum) throw;  // We have written a later one meanwhile.
    const std::string report = folder_.set_aside(path, str_cat("is damaged: ", error.what()));
    const MutexLock lock(mutex_);
    if (const ItemPtr item = find(name)) {
      item->head.reset();
      item->written = 0;
    }
    throw Lost(ErrorCode::kUnavailable, report);
  }
}

void Disk::await_writer(const Deadline& deadline) {
  MutexLock lock(mutex_);
  write_ended_.wait_for(lock, deadline.remaining(kInterruptInterval));
}

void Disk::finish() {
  std::vector<std::pair<std::string, std::uint64_t>> unwritten;
  {
    const MutexLock lock(mutex_);
    for (const auto& [name, item] : items_) {
      if (!item->is_written()) unwritten.emplace_back(name, item->wanted);
    }
  }
  for (const auto& [name, version] : unwritten) {
    log_line(LogLevel::kInfo, "stopping once ", quote(name), " is on disk");
    try {
      flush(name, version, Deadline(kForever), [] { return false; });
    } catch (const Error& error) {
      log_line(LogLevel::kError, quote(name), " is not on disk: ", error.what());
    }
  }
}

Disk::ItemPtr Disk::find(std::string_view name) const {
  const auto found = items_.find(name);
  return found != items_.end() ? found->second : nullptr;
}

const Disk::ItemPtr& Disk::find_or_add(const std::string& name) {
  ItemPtr& item = items_[name];
  if (!item) item = std::make_shared<Item>();
  return item;
}

// Unless it is due earlier.
void Disk::schedule(const std::string& name, Item& item, Clock::time_point time) {
  if (item.due && *item.due <= time) return;
  if (item.due) queue_.erase({*item.due, name});
  item.due = time;
  queue_.emplace(time, name);
  alarm_.ring_by(time);
}

void Disk::write_next() {
  MutexLock lock(mutex_);
  const Clock::time_point start = Clock::now();
  if (!queue_.empty() && queue_.begin()->first <= start) {
    const std::string name = queue_.extract(queue_.begin()).value().second;
    const ItemPtr item = find(name);
    item->due.reset();
    if (!item->is_written()) writing_ = {name, item->present.lock()};
    if (const Binding* const binding = writing_.second.get()) {
      std::optional<Error> failure;
      lock.unlock();
      try {
        write(name, *item, *binding);
      } catch (const Error& error) {
        failure = Error(error.code(), str_cat("cannot persist version ", binding->record.revision,
                                              " in ", quote(folder_.path()), ": ", error.what()));
      } catch (const std::bad_alloc&) {
        failure = Error(ErrorCode::kOutOfMemory, "the daemon itself is out of memory");
      }
      lock.lock();
      if (failure && !item->is_removed) note_failure(name, *item, *failure, start);
      writing_ = {};
      write_ended_.notify_all();
    }
  }
  if (!queue_.empty()) alarm_.ring_by(queue_.begin()->first);
}

void Disk::write(const std::string& name, Item& item, const Binding& binding) {
  const auto check_wanted = [&] {
    if (item.is_removed) fail(ErrorCode::kNotFound, "it was deleted");
  };
  folder_.claim();
  const std::string path = folder_.path_of(name);
  AtomicFile file(path);
  const FileHead head = write_bundle(file.fd(), name, binding, store_id_, files_, [&] {
    crash_point("a piece of a bundle is written");
    check_wanted();
  });
  crash_point("a bundle's file is synced");

  const Fd old_blocks(open(path.c_str(), O_PATH | O_CLOEXEC));  // As in remove().
  const MutexLock placing(placing_mutex_);
  check_wanted();
  if (is_there(path) && !is_in_place(name, head_of(name)))
    folder_.set_aside(path, "is not the file that this daemon had for " + quote(name));
  file.commit();
  crash_point("a bundle's file is in place");
  {
    const MutexLock lock(mutex_);
    item.head = head;
  }
  folder_.sync();
  const MutexLock lock(mutex_);
  item.written = head.version;
  item.pause = {};
  ++write_count_;
  if (std::exchange(item.failure, {})) log_line(LogLevel::kInfo, quote(name), " is on disk again");
}

// The log has the first of a run of failures, and each of another kind.
void Disk::note_failure(const std::string& name, Item& item, const Error& error,
                        Clock::time_point start) {
  if (!item.failure || item.failure->code() != error.code())
    log_line(LogLevel::kError, quote(name), ": ", error.what());
  ++failure_count_;
  item.failure = error;
  item.failed_start = start;
  item.pause = std::clamp(2 * item.pause, kFirstPause, kLongestPause);
  schedule(name, item, Clock::now() + item.pause);
}

bool Disk::is_in_place(const std::string& name, const FileHead& head) const {
  try {
    return read_head(open_file(folder_.path_of(name), O_RDONLY | O_NONBLOCK).get()).head.checksum ==
           head.checksum;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kOutOfMemory) throw;  // That says nothing of the file.
    return false;
  }
}

}  // namespace tensord::server
