// The one namespace of tensors, bundles and channels. Every change is in the catalog before it is
// visible.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "server/config/limits.h"
#include "server/names/binding.h"
#include "server/names/event_log.h"
#include "server/names/waiters.h"

namespace tensord::server {

// Thread-safe.
class Registry {
 public:
  struct Conditions {
    bool overwrite = false;
    std::optional<std::uint64_t> if_revision{};  // 0: the name must be free.
    RequestId request = 0;
  };

  struct Commit {
    std::string name;
    std::function<Binding()> staged;
    Conditions conditions{};
  };

  struct Counts {
    std::uint64_t tensors = 0;
    std::uint64_t bundles = 0;
    std::uint64_t channels = 0;
  };

  // Takes the snapshot's entries, even if they are over the budget.
  Registry(Catalog& catalog, Snapshot& snapshot, SegmentTable& table, Allocator& allocator,
           const SegmentFiles& files, const GpuMemory& gpus, const Limits& limits);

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
                  const Cancelled& cancelled = {});

  // What the names stand for at one moment.
  std::vector<BindingPtr> open_many(std::span<const std::string_view> names, Timeout timeout,
                                    const Cancelled& cancelled);

  void remove(const std::string& name, std::optional<std::uint64_t> if_revision, RequestId request);

  // Up to `limit` names with the prefix that come after `after`.
  std::vector<std::pair<std::string, BindingPtr>> list(std::string_view prefix,
                                                       std::string_view after, std::size_t limit);

  std::uint64_t revision();

  // Waits until there are some. Those for names without the prefix may take a moment longer.
  std::vector<Event> events_after(std::uint64_t revision, std::string_view prefix,
                                  const Cancelled& cancelled);

  Counts counts();

  // Ends every wait, now and from now on.
  void interrupt_waits();

 private:
  class Reservation;

  // What a name is to stand for, or null to free it.
  struct Update {
    const std::string& name;
    std::shared_ptr<Binding> binding;
  };

  std::uint64_t commit_all(std::span<const Commit> commits, RequestId request, bool says_which);
  BindingPtr find(std::string_view name) const TENSORD_REQUIRES(mutex_);
  BindingPtr find_instead(const std::string& name, const Blueprint& blueprint, RequestId request)
      TENSORD_REQUIRES(mutex_);
  std::uint64_t rebind(std::span<const Update> updates, RequestId request) TENSORD_REQUIRES(mutex_);
  void apply(const Update& update, std::uint64_t revision, SegmentFiles::LastFile& file)
      TENSORD_REQUIRES(mutex_);
  void prepare(const std::string& name, Binding& binding);
  void count(const std::string& name, const Binding& binding, int change) TENSORD_REQUIRES(mutex_);

  Catalog& catalog_;
  SegmentTable& table_;
  Allocator& allocator_;
  const SegmentFiles& files_;
  const GpuMemory& gpus_;
  const std::size_t max_names_;

  Mutex mutex_;
  Waiters waiters_ TENSORD_GUARDED_BY(mutex_);
  std::map<std::string, BindingPtr, std::less<>> bindings_ TENSORD_GUARDED_BY(mutex_);
  // So that racing creators do not each allocate.
  std::set<std::string> creating_ TENSORD_GUARDED_BY(mutex_);
  EventLog log_ TENSORD_GUARDED_BY(mutex_);
  Counts counts_ TENSORD_GUARDED_BY(mutex_);
};

}  // namespace tensord::server
