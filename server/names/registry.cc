#include "server/names/registry.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "core/fail.h"
#include "core/names.h"
#include "os/crash_point.h"
#include "server/catalog/entry_checks.h"
#include "server/host/log.h"

namespace tensord::server {
namespace {

// gRPC clients know a tensor by its name and version alone. If they have used this one, the name's
// next tensors start above it, so that no version stands for two states.
Unbinding unbinding_of(const Binding& binding, const SegmentFiles& files,
                       SegmentFiles::LastFile& file) {
  // Calls that found the old tensor in time, and whoever still holds it, go on counting.
  constexpr std::uint64_t kMargin = 1'000'000;
  const Cells cells = cells_of(binding);
  Unbinding unbinding{.segment = cells.segment, .lock_index = cells.first};
  if (cells.count == 0) return unbinding;
  const std::optional<SegmentFiles::Versions> versions = files.versions(cells, file);
  if (!versions) {
    unbinding.first_version = above_lost_counts();
  } else if (versions->were_reported) {
    unbinding.first_version = versions->highest + kMargin;
  }
  return unbinding;
}

void check_revision(const BindingPtr& binding, std::optional<std::uint64_t> expected) {
  const std::uint64_t actual = binding ? binding->record.revision : 0;
  if (!expected || *expected == actual) return;
  fail(ErrorCode::kConflict, binding ? str_cat("it is at version ", actual) : "it does not exist",
       " but version ", *expected, " was expected");
}

[[noreturn]] void fail_not_found() { fail(ErrorCode::kNotFound, "nothing has this name"); }

[[noreturn]] void fail_missing(Timeout waited) {
  if (waited.duration().count() == 0) fail_not_found();
  fail(ErrorCode::kTimeout, "the name did not appear in time");
}

template <typename Body>
void with_name_if(bool is_wanted, std::string_view name, const Body& body) {
  if (!is_wanted) return body();
  with_context([&] { return quote(name); }, body);
}

}  // namespace

// Marks a name as being created, and lets go of the mutex, for as long as it lives.
class Registry::Reservation {
 public:
  Reservation(Registry& registry, std::unique_lock<std::mutex>& lock, const std::string& name)
      : registry_(registry), lock_(lock), position_(registry.creating_.insert(name).first) {
    lock.unlock();
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {
    lock_.lock();
    registry_.waiters_.wake(*position_);
    registry_.creating_.erase(position_);
  }

 private:
  Registry& registry_;
  std::unique_lock<std::mutex>& lock_;
  std::set<std::string>::iterator position_;
};

Registry::Registry(Catalog& catalog, Snapshot& snapshot, SegmentTable& table, Allocator& allocator,
                   const SegmentFiles& files, const GpuMemory& gpus, const Limits& limits)
    : catalog_(catalog),
      table_(table),
      allocator_(allocator),
      files_(files),
      gpus_(gpus),
      max_names_(limits.names),
      waiters_(limits.waiting_calls),
      log_(catalog.revision()) {
  std::unordered_map<shm::SegmentId, std::optional<std::string>> damage;
  shm::Retirement last_change = shm::kDeleted;
  std::vector<std::pair<std::string, std::uint64_t>> outdated;
  for (auto& [name, record] : snapshot.entries) {
    if (table.is_freed(record)) {
      outdated.emplace_back(name, record.revision);
      continue;
    }
    if (record.revision == catalog.revision()) last_change = shm::kReplaced;
    const auto [known, is_new] = damage.try_emplace(record.segment);
    if (is_new) known->second = files.damage(record.segment);
    // The name stays, so that opening it explains the damage and deleting it works.
    if (known->second)
      log_line(LogLevel::kError, "cannot serve ", quote(name), ": ", *known->second);
    const auto binding = std::make_shared<Binding>(stage(table, std::move(record), nullptr));
    allocator.reclaimer().raise(binding->charge, description_cost(name, binding->record.contents),
                                Reclaimer::IfFull::kOverdraw);
    if (gpus.is_lost(binding->lease.record()))
      log_line(LogLevel::kError, quote(name), " was on a GPU, and is lost");
    count(name, *binding, 1);
    bindings_.emplace(std::move(name), binding);
  }
  // The last daemon may have died between its last change and telling the clients.
  SegmentFiles::LastFile file;
  for (const Unbinding& last : snapshot.unbindings) {
    if (last.revision == catalog.revision() && table.data_bytes(last.segment) != 0)
      files.retire(table.keep(last.segment, nullptr).record(), last.lock_index, last_change, file);
  }
  // A damaged catalog has lost the change that freed these, and only zeros are left of them.
  for (const auto& [name, revision] : outdated) {
    log_line(LogLevel::kError, "cannot serve ", quote(name), ": its record is out of date");
    const Catalog::Rebinding removal{name, revision, nullptr,
                                     Unbinding{.first_version = above_lost_counts()}};
    log_ = EventLog(catalog.change({&removal, 1}, 0));
  }
}

BindingPtr Registry::create(const std::string& name, const Blueprint& blueprint, RequestId request,
                            const Cancelled& cancelled) {
  check_name(name);
  MutexLock lock(mutex_);
  while (creating_.contains(name)) waiters_.pause(lock, {name}, Deadline(kForever), cancelled);
  if (BindingPtr existing = find_instead(name, blueprint, request)) return existing;
  std::shared_ptr<Binding> staged;
  {
    const Reservation reservation(*this, lock, name);
    staged = std::make_shared<Binding>(stage(allocator_, blueprint));
    crash_point("a tensor is filled");
    prepare(name, *staged);
  }
  // A commit does not wait for the reservation.
  if (BindingPtr existing = find_instead(name, blueprint, request)) return existing;
  rebind(std::array{Update{name, staged}}, request);
  return staged;
}

// What a create returns instead of making anything: its own earlier result, or what will do as
// well.
BindingPtr Registry::find_instead(const std::string& name, const Blueprint& blueprint,
                                  RequestId request) {
  BindingPtr binding = find(name);
  const auto revision = catalog_.revision_made_by(request);
  if (revision && !(binding && binding->record.revision == *revision))
    fail(ErrorCode::kNotFound, "it was created, but has been deleted or replaced since");
  if (binding && !revision) blueprint.check_existing(*binding);
  return binding;
}

std::uint64_t Registry::commit(const std::string& name, const std::function<Binding()>& staged,
                               const Conditions& conditions) {
  return commit_all(std::array{Commit{name, staged, conditions}}, conditions.request, false);
}

std::uint64_t Registry::commit_many(std::span<const Commit> commits, RequestId request) {
  return commit_all(commits, request, true);
}

// An error `says_which` name it is about.
std::uint64_t Registry::commit_all(std::span<const Commit> commits, RequestId request,
                                   bool says_which) {
  if (const auto revision = catalog_.revision_made_by(request)) return *revision;
  std::vector<Update> updates;
  std::unordered_set<std::string_view> names;
  for (const Commit& commit : commits) {
    with_name_if(says_which, commit.name, [&] {
      check_name(commit.name);
      if (!names.insert(commit.name).second) fail_invalid("the name is given twice");
      const auto binding = std::make_shared<Binding>(commit.staged());
      check_entry(binding->record, binding->lease.record());
      gpus_.check_not_lost(binding->lease.record());
      prepare(commit.name, *binding);
      updates.push_back({commit.name, binding});
    });
  }
  const MutexLock lock(mutex_);
  if (const auto revision = catalog_.revision_made_by(request)) return *revision;
  for (std::size_t i = 0; i < commits.size(); ++i) {
    const BindingPtr old = find(commits[i].name);
    const Conditions& conditions = commits[i].conditions;
    with_name_if(says_which, commits[i].name, [&] {
      check_revision(old, conditions.if_revision);
      if (old && (!conditions.overwrite || old->record.kind != updates[i].binding->record.kind))
        fail_taken(*old);
    });
  }
  return updates.empty() ? log_.revision() : rebind(updates, request);
}

BindingPtr Registry::open(std::string_view name, std::uint64_t newer_than, Timeout timeout,
                          const Cancelled& cancelled) {
  const Deadline deadline(timeout);
  MutexLock lock(mutex_);
  while (true) {
    BindingPtr binding = find(name);
    if (binding && binding->record.revision > newer_than) {
      // The reply takes about as much again.
      if (binding->charge.bytes() >= HeapTrimmer::kWorthwhileBytes)
        allocator_.reclaimer().heap().note_garbage(binding->charge.bytes());
      return binding;
    }
    if (deadline.expired()) {
      if (binding) fail(ErrorCode::kTimeout, "it is still at version ", binding->record.revision);
      fail_missing(timeout);
    }
    binding.reset();  // Waiting must not keep an old version's memory.
    waiters_.pause(lock, {name}, deadline, cancelled);
  }
}

std::vector<BindingPtr> Registry::open_many(std::span<const std::string_view> names,
                                            Timeout timeout, const Cancelled& cancelled) {
  const Deadline deadline(timeout);
  MutexLock lock(mutex_);
  // It goes round until it has found them all without a pause, so names that come one after another
  // cost one look each.
  std::vector<BindingPtr> found(names.size());
  for (std::size_t i = 0, in_a_row = 0; in_a_row < names.size();) {
    found[i] = find(names[i]);
    if (found[i]) {
      i = (i + 1) % names.size();
      ++in_a_row;
      continue;
    }
    if (deadline.expired()) with_context(quote(names[i]), [&] { fail_missing(timeout); });
    for (; in_a_row > 0; --in_a_row)  // Waiting must not keep their memory.
      found[(i + names.size() - in_a_row) % names.size()].reset();
    waiters_.pause(lock, {names[i]}, deadline, cancelled);
  }
  return found;
}

void Registry::remove(const std::string& name, std::optional<std::uint64_t> if_revision,
                      RequestId request) {
  check_name(name);
  const MutexLock lock(mutex_);
  if (catalog_.revision_made_by(request)) return;
  const BindingPtr binding = find(name);
  if (!binding) fail_not_found();
  check_revision(binding, if_revision);
  rebind(std::array{Update{name, nullptr}}, request);
}

std::vector<std::pair<std::string, BindingPtr>> Registry::list(std::string_view prefix,
                                                               std::string_view after,
                                                               std::size_t limit) {
  std::vector<std::pair<std::string, BindingPtr>> page;
  const MutexLock lock(mutex_);
  auto next = after < prefix ? bindings_.lower_bound(prefix) : bindings_.upper_bound(after);
  for (; next != bindings_.end() && next->first.starts_with(prefix) && page.size() < limit;
       ++next) {
    page.emplace_back(*next);
  }
  return page;
}

std::uint64_t Registry::revision() {
  const MutexLock lock(mutex_);
  return log_.revision();
}

std::vector<Event> Registry::events_after(std::uint64_t revision, std::string_view prefix,
                                          const Cancelled& cancelled) {
  MutexLock lock(mutex_);
  while (log_.revision() == revision)
    waiters_.pause(lock, {prefix, true}, Deadline(kForever), cancelled);
  return log_.after(revision);
}

Registry::Counts Registry::counts() {
  const MutexLock lock(mutex_);
  return counts_;
}

void Registry::interrupt_waits() {
  const MutexLock lock(mutex_);
  waiters_.interrupt();
}

BindingPtr Registry::find(std::string_view name) const {
  const auto found = bindings_.find(name);
  return found != bindings_.end() ? found->second : nullptr;
}

// Returns the last of the new revisions.
std::uint64_t Registry::rebind(std::span<const Update> updates, RequestId request) {
  std::vector<Catalog::Rebinding> rebindings;
  SegmentFiles::LastFile file;
  std::size_t name_count = bindings_.size();
  for (const auto& [name, binding] : updates) {
    const BindingPtr old = find(name);
    if (!old && ++name_count > max_names_)
      fail(ErrorCode::kOutOfMemory, "the limit of ", max_names_,
           " names is reached; delete some, or raise --max-names");
    const auto unbinding = old ? std::optional(unbinding_of(*old, files_, file)) : std::nullopt;
    const std::uint64_t first_version =
        std::max(catalog_.first_version(name), unbinding ? unbinding->first_version : 0);
    if (binding && first_version != 0) files_.raise_versions(cells_of(*binding), first_version);
    rebindings.push_back(
        {name, old ? old->record.revision : 0, binding ? &binding->record : nullptr, unbinding});
  }
  std::uint64_t revision = catalog_.change(rebindings, request) - updates.size();
  for (const Update& update : updates) {
    apply(update, ++revision, file);
    crash_point("a change is applied");
  }
  return revision;
}

// Once the catalog has it.
void Registry::apply(const Update& update, std::uint64_t revision, SegmentFiles::LastFile& file) {
  const auto& [name, binding] = update;
  const auto position = bindings_.try_emplace(name).first;
  const BindingPtr old = std::exchange(position->second, binding);
  if (binding) {
    binding->record.revision = revision;
    count(name, *binding, 1);
  } else {
    bindings_.erase(position);
  }
  if (old) {
    count(name, *old, -1);
    files_.retire(old->lease.record(), cells_of(*old).first,
                  binding ? shm::kReplaced : shm::kDeleted, file);
    allocator_.reclaimer().note_rebound(name, binding ? &binding->lease.record() : nullptr);
  }
  log_.add({name, (binding ? binding : old)->record.kind, revision, !binding});
  waiters_.wake(name);
}

// Refuses what could not be kept. Making room may take long, so the mutex is not held.
void Registry::prepare(const std::string& name, Binding& binding) {
  charge_description(allocator_.reclaimer(), binding.charge, binding.record.kind,
                     description_cost(name, binding.record.contents));
  table_.check_not_removed(binding.lease);
}

// `change` is 1 or -1.
void Registry::count(const std::string& name, const Binding& binding, int change) {
  const EntryKind kind = binding.record.kind;
  (kind == EntryKind::kTensor   ? counts_.tensors
   : kind == EntryKind::kBundle ? counts_.bundles
                                : counts_.channels) += change;
  if (change > 0) {
    table_.note_named(binding.lease, name, binding.bytes);
  } else {
    table_.note_name_gone(binding.lease, binding.bytes);
  }
}

}  // namespace tensord::server
