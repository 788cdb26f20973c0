// The part of Registry that takes over what the catalog and the data folder have.
#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "server/host/log.h"
#include "server/names/registry.h"

namespace tensord::server {

Registry::Registry(Catalog& catalog, Snapshot& snapshot, SegmentTable& table, Allocator& allocator,
                   const SegmentFiles& files, const GpuMemory& gpus, Disk& disk,
                   const Limits& limits)
    : catalog_(catalog),
      table_(table),
      allocator_(allocator),
      files_(files),
      gpus_(gpus),
      disk_(disk),
      max_names_(limits.names),
      waiters_(limits.waiting_calls),
      log_(catalog.revision()) {
  const MutexLock lock(mutex_);
  std::unordered_map<shm::SegmentId, std::optional<std::string>> damage;
  std::vector<std::pair<std::string, std::uint64_t>> outdated;
  // A walk through a million bindings takes long, so these two are noted on the way.
  std::vector<std::string> persisted;
  BindingPtr last_made;
  for (auto& [name, record] : snapshot.entries) {
    if (table.is_freed(record)) {
      outdated.emplace_back(name, record.revision);
      continue;
    }
    const auto [known, is_new] = damage.try_emplace(record.segment);
    if (is_new) known->second = files.damage(record.segment);
    // The name stays, so that opening it explains the damage and deleting it works.
    if (known->second)
      log_line(LogLevel::kError, "cannot serve ", quote(name), ": ", *known->second);
    BindingPtr binding = adopt(name, std::move(record));
    if (gpus.is_lost(binding->lease.record()))
      log_line(LogLevel::kError, quote(name), " was on a GPU, and is lost");
    count(binding->record.kind, 1);
    histories_.advance(name, nullptr, binding.get());
    if (binding->record.retention.persist) persisted.push_back(name);
    if (binding->record.revision == log_.revision()) last_made = binding;
    bindings_.emplace(std::move(name), std::move(binding));
  }
  for (auto& [name, record] : snapshot.earlier_versions)
    histories_.adopt(name, adopt(name, std::move(record)));
  repeat_last_marks(snapshot, std::exchange(last_made, nullptr).get());
  // A damaged catalog has lost the change that freed these, and only zeros are left of them.
  for (const auto& [name, revision] : outdated) {
    log_line(LogLevel::kError, "cannot serve ", quote(name), ": its record is out of date");
    const Catalog::Rebinding removal{name, revision, nullptr,
                                     Unbinding{.first_version = above_lost_counts()}};
    log_ = EventLog(catalog.change({&removal, 1}, 0));
  }
  adopt_files();
  for (const std::string& name : persisted) {
    if (const BindingPtr binding = find(name)) disk_.submit(name, binding);
  }
}

BindingPtr Registry::adopt(const std::string& name, EntryRecord record) {
  const auto binding = std::make_shared<Binding>(stage(table_, std::move(record), nullptr));
  allocator_.reclaimer().raise(binding->charge, description_cost(name, binding->record.contents),
                               Reclaimer::IfFull::kOverdraw);
  table_.note_named(binding->lease, name, binding->bytes);
  return binding;
}

// The last daemon may have died between its last change and telling the clients. That has `made`
// a binding, or null.
void Registry::repeat_last_marks(const Snapshot& snapshot, const Binding* made) {
  const std::uint64_t last = catalog_.revision();
  const shm::Retirement how = made != nullptr ? shm::kReplaced : shm::kDeleted;
  SegmentFiles::LastFile file;
  for (const Unbinding& each : snapshot.unbindings) {
    if (each.revision == last && table_.data_bytes(each.segment) != 0)
      files_.retire(table_.keep(each.segment, nullptr).record(), each.lock_index, how, file);
  }
  if (made == nullptr) return;
  const EntryRecord& record = made->record;
  if (record.retention.seals() && files_.is_retired(record.segment))
    files_.reinstate(record.segment, last);
}

void Registry::adopt_files() {
  const DataFolder::Survey survey = disk_.folder().survey();
  // A reboot has lost the revisions, of which later ones than these may have been seen.
  std::uint64_t newest = survey.had_others ? 1 : 0;
  for (const StoredBundle& file : survey.bundles) newest = std::max(newest, file.head.version);
  if (log_.revision() < newest) skip_to(std::max(newest, above_lost_counts()));

  // Files that were copied from other stores may have versions that other names have here.
  std::unordered_map<std::uint64_t, bool> is_taken;
  for (const StoredBundle& file : survey.bundles) is_taken[file.head.version] = false;
  const auto take = [&](const BindingPtr& binding) {
    const auto found = is_taken.find(binding->record.revision);
    if (found != is_taken.end()) found->second = true;
  };
  for (const auto& [name, binding] : bindings_) {
    if (is_taken.empty()) break;
    take(binding);
    std::ranges::for_each(histories_.earlier(name), take);
  }
  for (const StoredBundle& file : survey.bundles)
    adopt_file(file, std::exchange(is_taken[file.head.version], true));
}

void Registry::adopt_file(const StoredBundle& file, bool is_version_taken) {
  const auto& [name, head] = file;
  BindingPtr binding = find(name);
  const bool is_its_file =
      binding && binding->record.retention.persist && head.version <= binding->record.revision;
  if (binding && !is_its_file) {
    disk_.folder().set_aside(disk_.folder().path_of(name),
                             str_cat("has another ", quote(name), " than the one in memory"));
    return;
  }
  const auto is_intact = [&](const BindingPtr& each) {
    return !files_.damage(each->record.segment);
  };
  if (binding && (is_intact(binding) || std::ranges::any_of(histories_.earlier(name), is_intact))) {
    // Another store's numbers say nothing of its contents.
    return disk_.adopt(file, head.store_id == catalog_.store_id() ? head.version : 0);
  }
  if (binding) {
    log_line(LogLevel::kWarning, "serves version ", head.version, " of ", quote(name),
             " from disk instead");
    if (std::ranges::count(versions_of(name), head.version) != 0) is_version_taken = false;
    binding.reset();
    rebind(std::array{Update{name, nullptr}}, 0);
  }
  Stored& stored = stored_.emplace(name, head).first->second;
  if (is_version_taken) stored.version = skip_to(log_.revision() + 1);
  count(EntryKind::kBundle, 1);
  disk_.adopt(file, stored.version);
}

std::uint64_t Registry::skip_to(std::uint64_t revision) {
  catalog_.skip_to(revision);
  log_ = EventLog(revision);
  return revision;
}

}  // namespace tensord::server
