// The one namespace of tensors, bundles and channels. Every change is in the catalog before it is
// visible.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "server/config/limits.h"
#include "server/memory/allocator.h"
#include "server/names/event_log.h"
#include "server/names/waiters.h"

namespace tensord::server {

// Immutable. Whoever holds one keeps its segment alive.
struct Binding {
  EntryRecord record;
  std::uint64_t bytes;
  SegmentTable::Lease lease;
};

using BindingPtr = std::shared_ptr<const Binding>;

// Thread-safe.
class Registry {
 public:
  struct Create {
    Layout layout;
    Scalar fill;
    bool exist_ok = false;
    RequestId request = 0;
    MemorySpace space{};
  };

  struct CreateChannel {
    Contents planned;
    // Whether an existing channel must agree in these too.
    bool slots_matter = false;
    bool overflow_matters = false;
    RequestId request = 0;
  };

  struct Commit {
    EntryKind kind = EntryKind::kTensor;
    shm::SegmentId segment = 0;
    shm::Ticket ticket{};
    Contents contents;
    bool overwrite = false;
    std::optional<std::uint64_t> if_revision;  // 0: the name must be free.
    RequestId request = 0;
  };

  struct Counts {
    std::uint64_t tensors = 0;
    std::uint64_t bundles = 0;
    std::uint64_t channels = 0;
  };

  // Takes the snapshot's entries.
  Registry(Catalog& catalog, Snapshot& snapshot, SegmentTable& table, Allocator& allocator,
           const SegmentFiles& files, const GpuMemory& gpus, const Limits& limits);

  BindingPtr create(const std::string& name, const Create& create, const Cancelled& cancelled);

  BindingPtr create(const std::string& name, const CreateChannel& create,
                    const Cancelled& cancelled);

  // Returns the new revision.
  std::uint64_t commit(const std::string& name, Commit commit);

  BindingPtr open(std::string_view name, std::uint64_t newer_than = 0, Timeout timeout = kNoWait,
                  const Cancelled& cancelled = {});

  bool is_at(std::string_view name, std::uint64_t revision);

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

  // Binds the name to what `make` returns, unless it is taken by something that `check` accepts.
  BindingPtr find_or_make(const std::string& name, RequestId request, const Cancelled& cancelled,
                          const std::function<void(const Binding&)>& check,
                          const std::function<Binding()>& make);

  // These need mutex_.
  BindingPtr find(std::string_view name) const;
  BindingPtr rebind(const std::string& name, std::shared_ptr<Binding> binding, RequestId request);
  void check_room(const Binding* old, const Binding& binding) const;
  void count(const Binding& binding, int change);

  Catalog& catalog_;
  SegmentTable& table_;
  Allocator& allocator_;
  const SegmentFiles& files_;
  const GpuMemory& gpus_;
  const std::size_t max_names_;

  std::mutex mutex_;
  Waiters waiters_;
  std::map<std::string, BindingPtr, std::less<>> bindings_;
  std::set<std::string> creating_;  // So that racing creators do not each allocate.
  EventLog log_;
  Counts counts_;
  std::uint64_t description_bytes_ = 0;
};

}  // namespace tensord::server
