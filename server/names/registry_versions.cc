// The part of Registry that serves a bundle's earlier versions.
#include <algorithm>
#include <array>

#include "core/names.h"
#include "server/names/registry.h"

namespace tensord::server {
namespace {

[[noreturn]] void fail_not_kept(std::uint64_t version, const std::vector<std::uint64_t>& kept) {
  fail(ErrorCode::kNotFound, "version ", version, " is not kept; ",
       kept.size() == 1 ? str_cat("only version ", kept[0], " is")
                        : str_cat(kept.size(), " are, from ", kept.front(), " to ", kept.back()));
}

}  // namespace

std::vector<std::uint64_t> Registry::versions(std::string_view name) {
  check_name(name);
  const MutexLock lock(mutex_);
  return versions_of(name);
}

BindingPtr Registry::open_version(std::string_view name, std::uint64_t version,
                                  const Cancelled& cancelled, FromDisk from_disk) {
  MutexLock lock(mutex_);
  while (standing_of_bundle(name).revision == version && stored_.contains(name))
    read_back(lock, std::string(name), cancelled, from_disk);
  BindingPtr binding = find_version(name, version);
  histories_.note_use(name);
  return binding;
}

std::uint64_t Registry::rollback(const std::string& name, std::optional<std::uint64_t> version,
                                 RequestId request) {
  check_name(name);
  MutexLock lock(mutex_);
  while (true) {
    await_file_removal(lock, name);
    if (const auto revision = catalog_.revision_made_by(request)) return *revision;
    if (standing_of_bundle(name).revision != version || !stored_.contains(name)) break;
    read_back(lock, name, {}, FromDisk::kRead);
  }
  const Retention retention = standing_of_bundle(name).retention;
  const Histories::Versions& earlier = histories_.earlier(name);
  if (!retention.seals() || (!version && earlier.empty())) {
    fail(ErrorCode::kNotFound, "no earlier version is kept",
         retention.keep == 1 ? "; publish it with keep of 2 or more" : " yet");
  }
  const BindingPtr source = version ? find_version(name, *version) : earlier.back();
  gpus_.check_not_lost(source->lease.record());
  if (const auto damage = files_.damage(source->record.segment))
    fail(ErrorCode::kUnavailable, *damage);

  const auto binding = std::make_shared<Binding>(stage(table_, source->record, nullptr));
  binding->record.retention = retention;
  check_retention(*binding);
  // A full store is no reason to stay with a bad version, and `keep` bounds these.
  allocator_.reclaimer().raise(binding->charge, source->charge.bytes(),
                               Reclaimer::IfFull::kOverdraw);
  return rebind(std::array{Update{name, binding, Update::kRollback}}, request);
}

bool Registry::is_sealed_at(std::string_view name, std::uint64_t version) {
  const MutexLock lock(mutex_);
  const std::optional<Standing> standing = standing_of(name);
  return standing && standing->revision == version && standing->retention.seals();
}

std::uint64_t Registry::earlier_bytes() {
  const MutexLock lock(mutex_);
  return histories_.earlier_bytes();
}

Registry::Standing Registry::standing_of_bundle(std::string_view name) const {
  const std::optional<Standing> standing = standing_of(name);
  if (!standing) fail_not_found();
  if (standing->kind != EntryKind::kBundle)
    fail_invalid("it is not a bundle, and only those keep versions or go to disk");
  return *standing;
}

std::vector<std::uint64_t> Registry::versions_of(std::string_view name) const {
  std::vector<std::uint64_t> versions;
  for (const BindingPtr& earlier : histories_.earlier(name))
    versions.push_back(earlier->record.revision);
  versions.push_back(standing_of_bundle(name).revision);
  return versions;
}

// Of those in memory.
BindingPtr Registry::find_version(std::string_view name, std::uint64_t version) const {
  const auto revision_of = [](const BindingPtr& binding) { return binding->record.revision; };
  if (BindingPtr present = find(name); present && revision_of(present) == version) return present;
  const Histories::Versions& earlier = histories_.earlier(name);
  const auto found = std::ranges::find(earlier, version, revision_of);
  if (found == earlier.end()) fail_not_kept(version, versions_of(name));
  return *found;
}

}  // namespace tensord::server
