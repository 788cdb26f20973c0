#include "server/catalog/recovery.h"

#include <algorithm>
#include <unordered_set>

#include "core/fail.h"
#include "os/random.h"
#include "server/catalog/catalog_file.h"
#include "server/catalog/catalog_reader.h"
#include "server/catalog/purge.h"
#include "server/host/log.h"
#include "server/memory/segment_files.h"

namespace tensord::server {
namespace {

void report(const std::string& path, const std::vector<std::string>& problems) {
  constexpr std::size_t kMostShown = 100;
  log_line(LogLevel::kError, "the catalog ", path, " cannot be used, and is left as it is");
  for (std::size_t i = 0; i < std::min(problems.size(), kMostShown); ++i)
    log_line(LogLevel::kError, problems[i]);
}

// A lost change may have deleted or replaced what a record still names. The segment then says so.
void drop_retired_entries(const Instance& instance, Snapshot& snapshot) {
  const SegmentFiles files(instance, snapshot.store_id);
  std::erase_if(snapshot.entries, [&](const std::pair<std::string, EntryRecord>& named) {
    const auto& [name, entry] = named;
    std::uint32_t retired = files.is_retired(entry.segment) ? 1 : 0;
    if (retired == 0 && entry.kind == EntryKind::kTensor && !files.damage(entry.segment)) {
      read_at(files.open_existing(entry.segment).get(), writable_bytes_of(retired),
              shm::kLocksOffset + offsetof(shm::LockCell, retired) +
                  entry.contents.members[0].storage.lock_index * sizeof(shm::LockCell));
    }
    if (retired != 0)
      log_line(LogLevel::kError, "cannot serve ", quote(name), ": its record is out of date");
    return retired != 0;
  });
  std::unordered_set<std::string_view> names;
  for (const auto& [name, entry] : snapshot.entries) names.insert(name);
  std::erase_if(snapshot.earlier_versions,
                [&](const auto& named) { return !names.contains(named.first); });
}

// Any segment without a name may have had one in a record that is lost.
void set_strays_aside(const Instance& instance, Snapshot& snapshot) {
  std::unordered_set<shm::SegmentId> named;
  for (const auto& [name, entry] : snapshot.entries) named.insert(entry.segment);
  for (const auto& [name, entry] : snapshot.earlier_versions) named.insert(entry.segment);
  std::erase_if(snapshot.segments,
                [&](const SegmentRecord& segment) { return !named.contains(segment.header.id); });
  snapshot.strays = SegmentFiles(instance, snapshot.store_id).list();
  std::erase_if(snapshot.strays, [&](shm::SegmentId id) { return named.contains(id); });
}

// Revisions and versions must go on rising, though the latest may be lost.
void skip_lost_revisions(Snapshot& snapshot) {
  snapshot.changes.push_back({above_lost_counts(), 0});
  std::uint64_t first_version = above_lost_counts();
  for (const Unbinding& known : snapshot.unbindings)
    first_version = std::max(first_version, known.first_version);
  snapshot.unbindings = {{kEveryName, first_version}};
}

Recovery choose(const Instance& instance) {
  adopt_copy(instance.catalog_path(0));  // It may be all that is left of that generation.
  const std::vector<int> generations = instance.catalog_generations();
  Recovery fresh{instance.catalog_path(generations.empty() ? 0 : generations.back() + 1), {}};
  bool something_is_lost = false;
  for (const int generation : generations) {
    const std::string path = instance.catalog_path(generation);
    adopt_copy(path);
    Reading reading = read_catalog(path);
    if (reading.is_blank) {
      fresh.catalog_path = path;
    } else if (reading.problems.empty()) {
      if (generation != generations.back())
        log_line(LogLevel::kWarning, path, " is in use, and the later catalogs beside it are not");
      return {path, std::move(reading.snapshot)};
    } else {
      report(path, reading.problems);
      something_is_lost = true;
      fresh.snapshot = std::move(reading.snapshot);
    }
  }
  if (fresh.snapshot.store_id == 0) fresh.snapshot.store_id = random_u64() | 1;
  if (!something_is_lost &&
      (!instance.segment_paths().empty() || read_progress(fresh.catalog_path).revision != 0)) {
    log_line(LogLevel::kError, "the catalog ", fresh.catalog_path, " is missing");
    something_is_lost = true;
  }
  if (something_is_lost) {
    drop_retired_entries(instance, fresh.snapshot);
    set_strays_aside(instance, fresh.snapshot);
    skip_lost_revisions(fresh.snapshot);
  } else {
    continue_after_purge(instance, fresh.snapshot);
  }
  return fresh;
}

}  // namespace

Recovery recover(const Instance& instance) {
  Recovery recovery = choose(instance);
  const SegmentFiles files(instance, recovery.snapshot.store_id);
  const std::unordered_set strays(recovery.snapshot.strays.begin(), recovery.snapshot.strays.end());
  for (const std::string& path : instance.segment_paths()) {
    const std::optional<shm::SegmentId> id = files.id_of(path);
    if (!id || strays.contains(*id))
      log_line(LogLevel::kWarning, path, " is in no usable catalog, and is left as it is");
  }
  return recovery;
}

}  // namespace tensord::server
