// The one namespace of tensors, bundles, channels and tables. Every change is in the catalog before
// it is visible.
//
// A name is *bound* to memory, or else it is *stored*: a bundle that is only on disk, after a
// reboot or an eviction. The catalog does not have those, since the data folder does. Opening one
// reads it back, under the version that it had. Both moves take a revision, of which no watcher is
// told.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <variant>

#include "server/config/limits.h"
#include "server/disk/disk.h"
#include "server/names/binding.h"
#include "server/names/event_log.h"
#include "server/names/histories.h"
#include "server/names/reservation.h"

namespace tensord::server {

// Whether an open may read a stored name back. If not, it throws OnlyOnDisk.
enum class FromDisk { kRead, kRefuse };

struct OnlyOnDisk : std::exception {
  explicit OnlyOnDisk(std::uint64_t file_bytes) : bytes(file_bytes) {}
  std::uint64_t bytes;
};

// Thread-safe.
class Registry {
 public:
  struct Conditions {
    bool overwrite = false;
    std::optional<std::uint64_t> if_revision{};  // 0: the name must be free.
    RequestId request = 0;
    RetentionChange retention{};
  };

  struct Commit {
    std::string name;
    std::function<Binding()> staged;
    Conditions conditions{};
  };

  // A stored name's file. Its version is the name's.
  using Stored = FileHead;
  using Listed = std::pair<std::string, std::variant<BindingPtr, Stored>>;

  struct Counts {
    std::uint64_t tensors = 0;
    std::uint64_t bundles = 0;
    std::uint64_t channels = 0;
    std::uint64_t tables = 0;
    std::uint64_t evictions = 0;
  };

  // Takes the snapshot's entries, even if they are over the budget, and the data folder's files.
  Registry(Catalog& catalog, Snapshot& snapshot, SegmentTable& table, Allocator& allocator,
           const SegmentFiles& files, const GpuMemory& gpus, Disk& disk, const Limits& limits);

  // Stages the blueprint and binds the name to it, unless that is taken by something that will do.
  BindingPtr create(const std::string& name, const Blueprint& blueprint, RequestId request,
                    const Cancelled& cancelled);

  // Binds the name to what `staged` returns, which a retried request does not call again: its
  // memory may have gone. Returns the new revision.
  std::uint64_t commit(const std::string& name, const std::function<Binding()>& staged,
                       const Conditions& conditions);

  // The same for all of the names or none, as one request. Returns the last of the new revisions.
  std::uint64_t commit_many(std::span<const Commit> commits, RequestId request);

  BindingPtr open(std::string_view name, std::uint64_t newer_than = 0, Timeout timeout = kNoWait,
                  const Cancelled& cancelled = {}, FromDisk from_disk = FromDisk::kRead);

  // Null unless the name is bound, and to that kind of thing.
  BindingPtr find(std::string_view name, EntryKind kind);

  // What the names stand for at one moment.
  std::vector<BindingPtr> open_many(std::span<const std::string_view> names, Timeout timeout,
                                    const Cancelled& cancelled, FromDisk from_disk);

  void remove(const std::string& name, std::optional<std::uint64_t> if_revision, RequestId request);

  // Up to `limit` names with the prefix that come after `after`. list() has only the bound ones.
  std::vector<std::pair<std::string, BindingPtr>> list(std::string_view prefix,
                                                       std::string_view after, std::size_t limit);
  std::vector<Listed> list_with_stored(std::string_view prefix, std::string_view after,
                                       std::size_t limit);

  std::uint64_t revision();

  // Waits until there are some. Those for names without the prefix may take a moment longer.
  std::vector<Event> events_after(std::uint64_t revision, std::string_view prefix,
                                  const Cancelled& cancelled);

  Counts counts();

  // Ends every wait, now and from now on.
  void interrupt_waits();

  // In registry_versions.cc, for bundles.

  std::vector<std::uint64_t> versions(std::string_view name);
  BindingPtr open_version(std::string_view name, std::uint64_t version, const Cancelled& cancelled,
                          FromDisk from_disk = FromDisk::kRead);
  std::uint64_t rollback(const std::string& name, std::optional<std::uint64_t> version,
                         RequestId request);
  bool is_sealed_at(std::string_view name, std::uint64_t version);
  std::uint64_t earlier_bytes();

  // In registry_disk.cc.

  // As Disk::flush(), for the present version.
  std::uint64_t flush(const std::string& name, Timeout timeout, const Cancelled& cancelled);

  // The evictable names in memory, with the sizes of their present versions.
  std::map<std::string, std::uint64_t> evictable();

  // Lets go of that many bytes on the GPU, or on the host if it is null, and returns true; or else
  // of none. It evicts names, and waits for the disk if that would help.
  bool make_room(const cuda::Gpu* gpu, std::uint64_t bytes);

 private:
  // What a name is to stand for, or null to free it.
  struct Update {
    enum Cause { kRequest, kRollback, kToDisk, kFromDisk };

    const std::string& name;
    std::shared_ptr<Binding> binding;
    Cause cause = kRequest;
  };

  // What a bound name and a stored one both have.
  struct Standing {
    EntryKind kind;
    std::uint64_t revision;
    Retention retention;
  };

  // Names whose eviction would free enough, at once or when their versions are on disk.
  struct Victims {
    std::vector<std::string> names;
    std::uint64_t bytes = 0;
    std::uint64_t unwritten_bytes = 0;  // Of others.
  };

  std::uint64_t commit_all(std::span<const Commit> commits, RequestId request, bool says_which);
  void check_and_complete(const Commit& commit, Binding& binding) const TENSORD_REQUIRES(mutex_);
  BindingPtr find(std::string_view name) const TENSORD_REQUIRES(mutex_);
  std::optional<Standing> standing_of(std::string_view name) const TENSORD_REQUIRES(mutex_);
  BindingPtr find_instead(const std::string& name, const Blueprint& blueprint, RequestId request)
      TENSORD_REQUIRES(mutex_);
  std::uint64_t rebind(std::span<const Update> updates, RequestId request) TENSORD_REQUIRES(mutex_);
  Catalog::Rebinding plan(const Update& update, SegmentFiles::LastFile& file)
      TENSORD_REQUIRES(mutex_);
  void apply(const Update& update, std::uint64_t revision, SegmentFiles::LastFile& file)
      TENSORD_REQUIRES(mutex_);
  void prepare(const std::string& name, Binding& binding);
  void count(EntryKind kind, int change) TENSORD_REQUIRES(mutex_);

  // In registry_start.cc.
  BindingPtr adopt(const std::string& name, EntryRecord record) TENSORD_REQUIRES(mutex_);
  void repeat_last_marks(const Snapshot& snapshot, const Binding* made) TENSORD_REQUIRES(mutex_);
  void adopt_files() TENSORD_REQUIRES(mutex_);
  void adopt_file(const StoredBundle& file, bool is_version_taken) TENSORD_REQUIRES(mutex_);
  std::uint64_t skip_to(std::uint64_t revision) TENSORD_REQUIRES(mutex_);

  // In registry_versions.cc.
  Standing standing_of_bundle(std::string_view name) const TENSORD_REQUIRES(mutex_);
  std::vector<std::uint64_t> versions_of(std::string_view name) const TENSORD_REQUIRES(mutex_);
  BindingPtr find_version(std::string_view name, std::uint64_t version) const
      TENSORD_REQUIRES(mutex_);

  // In registry_disk.cc. Those that take the lock let go of it meanwhile.
  void await_file_removal(MutexLock& lock, std::string_view name) TENSORD_REQUIRES(mutex_);
  std::uint64_t rebind_with_file(MutexLock& lock, const Update& update, RequestId request)
      TENSORD_REQUIRES(mutex_);
  BindingPtr read_back(MutexLock& lock, const std::string& name, const Cancelled& cancelled,
                       FromDisk from_disk) TENSORD_REQUIRES(mutex_);
  Victims choose_victims(const cuda::Gpu* gpu, std::uint64_t bytes) TENSORD_REQUIRES(mutex_);
  std::uint64_t freed_by_evicting(const std::string& name, const cuda::Gpu* gpu)
      TENSORD_REQUIRES(mutex_);
  void evict(const std::vector<std::string>& names) TENSORD_REQUIRES(mutex_);

  Catalog& catalog_;
  SegmentTable& table_;
  Allocator& allocator_;
  const SegmentFiles& files_;
  const GpuMemory& gpus_;
  Disk& disk_;
  const std::size_t max_names_;

  Mutex mutex_;
  Waiters waiters_ TENSORD_GUARDED_BY(mutex_);
  std::map<std::string, BindingPtr, std::less<>> bindings_ TENSORD_GUARDED_BY(mutex_);
  std::map<std::string, Stored, std::less<>> stored_ TENSORD_GUARDED_BY(mutex_);
  Histories histories_ TENSORD_GUARDED_BY(mutex_);
  // Being created or read back, so that racing callers do not each allocate.
  NameSet filling_ TENSORD_GUARDED_BY(mutex_);
  // Their files are being removed, and nothing else may change them meanwhile.
  NameSet losing_file_ TENSORD_GUARDED_BY(mutex_);
  EventLog log_ TENSORD_GUARDED_BY(mutex_);
  Counts counts_ TENSORD_GUARDED_BY(mutex_);
};

}  // namespace tensord::server
