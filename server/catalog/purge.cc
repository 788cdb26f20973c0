#include "server/catalog/purge.h"

#include <fcntl.h>
#include <unistd.h>

#include <map>

#include "core/names.h"
#include "os/socket.h"
#include "server/catalog/catalog.h"
#include "server/catalog/catalog_file.h"
#include "server/catalog/catalog_reader.h"
#include "server/host/log.h"
#include "server/memory/gpu_memory.h"
#include "server/memory/reuse_marks.h"
#include "server/memory/sparse_slab.h"
#include "shm/channel/ring_format.h"

namespace tensord::server {
namespace {

// The note is 64-bit numbers: the last revision, then pairs of a name's hash and its first version.
using PurgeNote = std::vector<std::uint64_t>;

using NamedSegments = std::map<shm::SegmentId, const SegmentRecord*>;

Snapshot read_catalog_in_use(const Instance& instance) {
  for (const int generation : instance.catalog_generations()) {
    Reading reading = read_catalog(instance.catalog_path(generation));
    if (!reading.is_blank && reading.problems.empty()) return std::move(reading.snapshot);
  }
  return {};
}

NamedSegments named_segments(const Snapshot& snapshot) {
  NamedSegments named;
  for (const auto& [name, entry] : snapshot.entries) named[entry.segment] = nullptr;
  for (const SegmentRecord& segment : snapshot.segments) {
    if (named.contains(segment.header.id)) named[segment.header.id] = &segment;
  }
  return named;
}

// As for a deletion, only versions that a gRPC client may know must never come again.
PurgeNote note_for(const Snapshot& snapshot, const NamedSegments& named,
                   const SegmentFiles& files) {
  constexpr std::uint64_t kMargin = 1'000'000;  // For holders who go on writing.
  std::map<shm::SegmentId, SegmentFiles::Versions> reported;
  for (const auto& [id, segment] : named) {
    const auto versions = files.versions({id, 0, segment->header.lock_count});
    if (versions && versions->were_reported) reported[id] = *versions;
  }
  std::map<std::uint64_t, std::uint64_t> first_versions;
  const auto raise = [&](std::uint64_t hash, std::uint64_t version) {
    if (first_versions.size() + 1 >= Catalog::kRememberedNames) hash = kEveryName;
    if (version != 0) first_versions[hash] = std::max(first_versions[hash], version);
  };
  for (const Unbinding& known : snapshot.unbindings) raise(known.name_hash, known.first_version);
  for (const auto& [name, entry] : snapshot.entries) {
    if (!reported.contains(entry.segment)) continue;
    const auto versions =
        entry.kind == EntryKind::kTensor
            ? files.versions({entry.segment, entry.contents.members[0].storage.lock_index, 1})
            : reported[entry.segment];
    if (versions && versions->were_reported) raise(stable_hash(name), versions->highest + kMargin);
  }
  PurgeNote note = {progress_of(snapshot).revision};
  for (const auto& [hash, version] : first_versions) note.insert(note.end(), {hash, version});
  return note;
}

// A slab's header speaks for all its names. Waiters look at both words several times a second.
void tell_holders(const SegmentRecord& segment, const SegmentFiles& files, bool is_temporary) {
  const Fd file = files.open_existing(segment.header.id);
  write_at(file.get(), bytes_of(is_temporary ? shm::kDeleted : shm::kPurged),
           offsetof(shm::Header, retired));
  if (!segment.is_channel() || is_temporary) return;
  // A stream that its senders have ended is whole, and its receivers need not hear of the purge.
  const std::uint64_t offset = segment.header.data_offset + offsetof(shm::RingHeader, closed);
  std::uint32_t closed = 0;
  read_at(file.get(), writable_bytes_of(closed), offset);
  if (closed == 0) write_at(file.get(), bytes_of(shm::kPurged), offset);
}

// Nothing may keep a purge from freeing the memory.
template <typename Step>
void attempt_step(const Step& step) {
  try {
    step();
  } catch (const std::exception& error) {
    log_line(LogLevel::kWarning, "some clients may not notice the purge: ", error.what());
  }
}

}  // namespace

void purge_store(const Instance& instance, bool is_temporary) {
  Snapshot snapshot;
  attempt_step([&] { snapshot = read_catalog_in_use(instance); });
  instance.remove_catalogs();
  const SegmentFiles files(instance, snapshot.store_id);
  const NamedSegments named = named_segments(snapshot);
  if (!is_temporary && !snapshot.changes.empty()) {
    attempt_step([&] {
      const std::string path = purge_note_path(instance.socket());
      const PurgeNote note = note_for(snapshot, named, files);
      unlink(path.c_str());
      write_at(open_file(path, O_WRONLY | O_CREAT | O_EXCL).get(), std::as_bytes(std::span(note)),
               0);
    });
  }
  for (const auto& each : named)
    attempt_step([&] { tell_holders(*each.second, files, is_temporary); });
  for (const SegmentRecord& segment : snapshot.segments) {
    if (is_sparse(segment)) attempt_step([&] { SparseSlab(files, segment, true).purge(); });
    if (may_be_reused(segment) && !named.contains(segment.header.id))
      attempt_step(
          [&] { end_reuse(files.open_existing(segment.header.id).get(), segment.header); });
  }
  GpuMemory::purge(snapshot.segments);
  instance.purge();
}

void continue_after_purge(const Instance& instance, Snapshot& snapshot) {
  const Fd file(open(purge_note_path(instance.socket()).c_str(),
                     O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  if (!file) return;
  const struct stat status = stat_file(file.get());
  if (status.st_uid != geteuid() || !S_ISREG(status.st_mode)) return;
  PurgeNote note(std::min(static_cast<std::size_t>(status.st_size) / sizeof(std::uint64_t),
                          2 * Catalog::kRememberedNames + 1));
  read_at(file.get(), std::as_writable_bytes(std::span(note)), 0);
  if (note.empty()) return;
  const std::uint64_t most = 2 * above_lost_counts();  // Damage must not use up the counters.
  // The revision that is skipped is the purge's own. It ends the watches of the old store.
  snapshot.changes.push_back({std::min(note[0], most) + 1, 0});
  for (std::size_t i = 1; i + 1 < note.size(); i += 2)
    snapshot.unbindings.push_back({note[i], std::min(note[i + 1], most)});
}

}  // namespace tensord::server
