#include "server/names/registry.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "core/fail.h"
#include "core/names.h"
#include "os/crash_point.h"
#include "server/catalog/entry_checks.h"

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

// 0 stands for a name that is free.
void check_revision(std::uint64_t actual, std::optional<std::uint64_t> expected) {
  if (!expected || *expected == actual) return;
  fail(ErrorCode::kConflict,
       actual != 0 ? str_cat("it is at version ", actual) : "it does not exist", " but version ",
       *expected, " was expected");
}

[[noreturn]] void fail_stored() {
  fail(ErrorCode::kAlreadyExists, "the name is taken by a bundle");
}

// The first of the map's items that have the prefix and come after `after`.
template <typename Map, typename Page>
void add_page(const Map& map, std::string_view prefix, std::string_view after, std::size_t limit,
              Page& page) {
  auto next = after < prefix ? map.lower_bound(prefix) : map.upper_bound(after);
  for (; next != map.end() && next->first.starts_with(prefix) && limit-- > 0; ++next)
    page.emplace_back(next->first, next->second);
}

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

BindingPtr Registry::create(const std::string& name, const Blueprint& blueprint, RequestId request,
                            const Cancelled& cancelled) {
  check_name(name);
  MutexLock lock(mutex_);
  while (filling_.contains(name) && !stored_.contains(name))
    waiters_.pause(lock, {name}, Deadline(kForever), cancelled);
  if (BindingPtr existing = find_instead(name, blueprint, request)) return existing;
  std::shared_ptr<Binding> staged;
  {
    const Reservation reservation(filling_, name, waiters_, lock);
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
  if (stored_.contains(name)) fail_stored();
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
      if (commit.conditions.retention.persist == true && !disk_.folder().was_claimed())
        disk_.folder().claim();
      gpus_.check_not_lost(binding->lease.record());
      prepare(commit.name, *binding);
      updates.push_back({commit.name, binding});
    });
  }
  MutexLock lock(mutex_);
  // Only a bundle has a file, and only tensors come several at once.
  if (updates.size() == 1) await_file_removal(lock, updates[0].name);
  if (const auto revision = catalog_.revision_made_by(request)) return *revision;
  for (std::size_t i = 0; i < commits.size(); ++i) {
    with_name_if(says_which, commits[i].name, [&]() TENSORD_UNDER_MAKERS_LOCK {
      check_and_complete(commits[i], *updates[i].binding);
    });
  }
  if (updates.size() == 1) return rebind_with_file(lock, updates[0], request);
  return updates.empty() ? log_.revision() : rebind(updates, request);
}

// Gives the binding its name's retention.
void Registry::check_and_complete(const Commit& commit, Binding& binding) const {
  const Conditions& conditions = commit.conditions;
  const std::optional<Standing> old = standing_of(commit.name);
  check_revision(old ? old->revision : 0, conditions.if_revision);
  if (old && (!conditions.overwrite || old->kind != binding.record.kind)) {
    if (stored_.contains(commit.name)) fail_stored();
    fail_taken(*find(commit.name));
  }
  const Retention retention = conditions.retention.applied_to(old ? old->retention : Retention());
  binding.record.retention = retention;
  check_retention(binding);
  if (retention.seals() && binding.lease.record().header.undo_bytes != 0) {
    fail_invalid(
        "a bundle with keep, persist or evictable cannot be written, so it cannot be atomic; these "
        "stay with a name until they are given again");
  }
  if (retention.persist && !disk_.folder().was_claimed()) {
    fail(ErrorCode::kUnsupported,
         "it has persist, but the daemon has no --data-dir now; turn persist off, or restart the "
         "daemon with that flag");
  }
}

BindingPtr Registry::open(std::string_view name, std::uint64_t newer_than, Timeout timeout,
                          const Cancelled& cancelled, FromDisk from_disk) {
  const Deadline deadline(timeout);
  MutexLock lock(mutex_);
  while (true) {
    if (BindingPtr binding = find(name); binding && binding->record.revision > newer_than) {
      // The reply takes about as much again.
      if (binding->charge.bytes() >= HeapTrimmer::kWorthwhileBytes)
        allocator_.reclaimer().heap().note_garbage(binding->charge.bytes());
      if (binding->record.retention.evictable) histories_.note_use(name);
      return binding;
    }
    const std::optional<Standing> standing = standing_of(name);
    if (standing && standing->revision > newer_than) {
      read_back(lock, std::string(name), cancelled, from_disk);
    } else if (!deadline.expired()) {
      waiters_.pause(lock, {name}, deadline, cancelled);
    } else if (standing) {
      fail(ErrorCode::kTimeout, "it is still at version ", standing->revision);
    } else {
      fail_missing(timeout);
    }
  }
}

BindingPtr Registry::find(std::string_view name, EntryKind kind) {
  const MutexLock lock(mutex_);
  BindingPtr binding = find(name);
  return binding && binding->record.kind == kind ? binding : nullptr;
}

std::vector<BindingPtr> Registry::open_many(std::span<const std::string_view> names,
                                            Timeout timeout, const Cancelled& cancelled,
                                            FromDisk from_disk) {
  const Deadline deadline(timeout);
  MutexLock lock(mutex_);
  // It goes round until it has found them all without a pause, so names that come one after another
  // cost one look each.
  std::vector<BindingPtr> found(names.size());
  if (from_disk == FromDisk::kRefuse && !stored_.empty()) {
    std::uint64_t bytes = 0;
    for (const std::string_view name : NameSet(names.begin(), names.end()))
      bytes += stored_.contains(name) ? stored_.find(name)->second.file_bytes() : 0;
    if (bytes != 0) throw OnlyOnDisk(bytes);
  }
  std::vector<BindingPtr> read;  // So that reading one back does not evict the one before.
  for (std::size_t i = 0, in_a_row = 0; in_a_row < names.size();) {
    found[i] = find(names[i]);
    if (found[i]) {
      if (found[i]->record.retention.evictable) histories_.note_use(names[i]);
      i = (i + 1) % names.size();
      ++in_a_row;
      continue;
    }
    const bool is_stored = stored_.contains(names[i]);
    if (!is_stored && deadline.expired())
      with_context(quote(names[i]), [&] { fail_missing(timeout); });
    for (; in_a_row > 0; --in_a_row)  // Waiting must not keep their memory.
      found[(i + names.size() - in_a_row) % names.size()].reset();
    if (is_stored) {
      read.push_back(with_context(quote(names[i]), [&]() TENSORD_UNDER_MAKERS_LOCK {
        return read_back(lock, std::string(names[i]), cancelled, from_disk);
      }));
    } else {
      read.clear();
      waiters_.pause(lock, {names[i]}, deadline, cancelled);
    }
  }
  return found;
}

void Registry::remove(const std::string& name, std::optional<std::uint64_t> if_revision,
                      RequestId request) {
  check_name(name);
  MutexLock lock(mutex_);
  await_file_removal(lock, name);
  if (catalog_.revision_made_by(request)) return;
  const std::optional<Standing> standing = standing_of(name);
  if (!standing) fail_not_found();
  check_revision(standing->revision, if_revision);
  rebind_with_file(lock, {name, nullptr}, request);
}

std::vector<std::pair<std::string, BindingPtr>> Registry::list(std::string_view prefix,
                                                               std::string_view after,
                                                               std::size_t limit) {
  std::vector<std::pair<std::string, BindingPtr>> page;
  const MutexLock lock(mutex_);
  add_page(bindings_, prefix, after, limit, page);
  return page;
}

std::vector<Registry::Listed> Registry::list_with_stored(std::string_view prefix,
                                                         std::string_view after,
                                                         std::size_t limit) {
  std::vector<Listed> page;
  const MutexLock lock(mutex_);
  add_page(bindings_, prefix, after, limit, page);
  const auto bound_count = std::ssize(page);
  add_page(stored_, prefix, after, limit, page);
  std::ranges::inplace_merge(page, page.begin() + bound_count, {}, &Listed::first);
  page.resize(std::min(page.size(), limit));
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
  disk_.interrupt_reads();
}

BindingPtr Registry::find(std::string_view name) const {
  const auto found = bindings_.find(name);
  return found != bindings_.end() ? found->second : nullptr;
}

std::optional<Registry::Standing> Registry::standing_of(std::string_view name) const {
  if (const BindingPtr binding = find(name))
    return Standing{binding->record.kind, binding->record.revision, binding->record.retention};
  const auto stored = stored_.find(name);
  if (stored == stored_.end()) return std::nullopt;
  return Standing{EntryKind::kBundle, stored->second.version, stored->second.retention()};
}

// Returns the last of the new revisions.
std::uint64_t Registry::rebind(std::span<const Update> updates, RequestId request) {
  std::vector<Catalog::Rebinding> rebindings;
  SegmentFiles::LastFile file;
  std::size_t name_count = bindings_.size() + stored_.size();
  for (const Update& update : updates) {
    rebindings.push_back(plan(update, file));
    const bool is_new = rebindings.back().replaced == 0 && !stored_.contains(update.name);
    if (is_new && ++name_count > max_names_)
      fail(ErrorCode::kOutOfMemory, "the limit of ", max_names_,
           " names is reached; delete some, or raise --max-names");
  }
  std::uint64_t revision = catalog_.change(rebindings, request) - updates.size();
  for (const Update& update : updates) {
    apply(update, ++revision, file);
    crash_point("a change is applied");
  }
  return revision;
}

// It also readies the new segment, which nobody can open yet.
Catalog::Rebinding Registry::plan(const Update& update, SegmentFiles::LastFile& file) {
  const auto& [name, binding, cause] = update;
  const BindingPtr old = find(name);
  auto unbinding = old ? std::optional(unbinding_of(*old, files_, file)) : std::nullopt;
  const std::uint64_t first_version =
      std::max(catalog_.first_version(name), unbinding ? unbinding->first_version : 0);
  if (binding && first_version != 0) files_.raise_versions(cells_of(*binding), first_version);
  if (binding && binding->record.retention.seals()) files_.seal(binding->record.segment);
  if (cause == Update::kRollback && unbinding && unbinding->segment == binding->record.segment)
    unbinding->segment = 0;
  auto [keeps_old, dropped] = histories_.plan(name, old.get(), binding.get());
  return {.name = name,
          .replaced = old ? old->record.revision : 0,
          .entry = binding ? &binding->record : nullptr,
          .unbinding = unbinding,
          .has_own_revision = cause == Update::kFromDisk,
          .was_sealed = old && old->record.retention.seals(),
          .keeps_replaced = keeps_old,
          .dropped_versions = std::move(dropped)};
}

// Once the catalog has it.
void Registry::apply(const Update& update, std::uint64_t revision, SegmentFiles::LastFile& file) {
  const auto& [name, binding, cause] = update;
  const auto position = bindings_.try_emplace(name).first;
  const BindingPtr old = std::exchange(position->second, binding);
  if (stored_.erase(name) != 0) count(EntryKind::kBundle, -1);
  if (binding) {
    if (cause != Update::kFromDisk) binding->record.revision = revision;
    count(binding->record.kind, 1);
    table_.note_named(binding->lease, name, binding->bytes);
    if (binding->record.retention.persist) disk_.submit(name, binding);
  } else {
    bindings_.erase(position);
  }
  if (cause == Update::kToDisk) {
    stored_.emplace(name, disk_.head_of(name)).first->second.version = old->record.revision;
    count(EntryKind::kBundle, 1);
  }
  if (old) {
    count(old->record.kind, -1);
    if (cause != Update::kRollback || old->record.segment != binding->record.segment) {
      files_.retire(old->lease.record(), cells_of(*old).first,
                    binding ? shm::kReplaced : shm::kDeleted, file);
    }
    allocator_.reclaimer().note_rebound(name, binding ? &binding->lease.record() : nullptr);
  }
  if (cause == Update::kRollback) files_.reinstate(binding->record.segment, revision);
  for (const BindingPtr& dropped : histories_.advance(name, old, binding.get()))
    table_.note_name_gone(dropped->lease, dropped->bytes);

  const bool is_move = cause == Update::kToDisk || cause == Update::kFromDisk;
  const EntryKind kind = binding ? binding->record.kind : EntryKind::kBundle;
  log_.add({is_move ? "" : name, old ? old->record.kind : kind, revision, !binding});
  waiters_.wake(name);
}

// Refuses what could not be kept. Making room may take long, so the mutex is not held.
void Registry::prepare(const std::string& name, Binding& binding) {
  charge_description(allocator_.reclaimer(), binding.charge, binding.record.kind,
                     description_cost(name, binding.record.contents));
  table_.check_not_removed(binding.lease);
}

// `change` is 1 or -1.
void Registry::count(EntryKind kind, int change) {
  switch (kind) {
    case EntryKind::kTensor: counts_.tensors += change; break;
    case EntryKind::kBundle: counts_.bundles += change; break;
    case EntryKind::kChannel: counts_.channels += change; break;
    case EntryKind::kTable: counts_.tables += change; break;
  }
}

}  // namespace tensord::server
