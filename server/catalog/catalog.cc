#include "server/catalog/catalog.h"

#include "core/names.h"
#include "os/crash_point.h"
#include "proto/convert.h"
#include "server/catalog/catalog_file.h"

namespace tensord::server {
namespace {

using sqlite::Database;

constexpr std::uint64_t kRowBytes = 128;  // About, without a name or contents.

// `contents` is a tensord.v1.Contents message, and `gpu` a GpuBuffer or empty.
// `changes` is a ring of the latest revisions.
constexpr const char* kSchema = R"(
  CREATE TABLE store (id INTEGER NOT NULL);
  CREATE TABLE segments (id INTEGER PRIMARY KEY, kind INTEGER NOT NULL, ticket BLOB NOT NULL,
                         slot_count INTEGER NOT NULL, data_bytes INTEGER NOT NULL, gpu BLOB);
  CREATE TABLE entries (revision INTEGER PRIMARY KEY, name BLOB NOT NULL, kind INTEGER NOT NULL,
                        segment INTEGER NOT NULL, contents BLOB);
  CREATE TABLE changes (position INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
                        request_id INTEGER NOT NULL);
  CREATE TABLE pins (id INTEGER PRIMARY KEY, segment INTEGER NOT NULL,
                     expiry_unix_micros INTEGER NOT NULL);
  CREATE TABLE strays (id INTEGER PRIMARY KEY);
  PRAGMA user_version = 1;
)";

// Format 1 may lack these tables, and a daemon that does not know them passes them by.
// `sent_pins` has the pins that have a sender, and `undo_logs` a row for each atomic segment.
// `retentions` has one for each sealed entry, and `earlier_versions` the entries that these keep.
constexpr const char* kAdditions = R"(
  CREATE TABLE IF NOT EXISTS unbindings (
    name_hash INTEGER PRIMARY KEY, first_version INTEGER NOT NULL, revision INTEGER NOT NULL,
    segment INTEGER NOT NULL, lock_index INTEGER NOT NULL);
  CREATE TABLE IF NOT EXISTS sent_pins (
    id INTEGER PRIMARY KEY, segment INTEGER NOT NULL, expiry_unix_micros INTEGER NOT NULL,
    session INTEGER NOT NULL, carrier INTEGER NOT NULL, is_needed_to_claim INTEGER NOT NULL,
    name BLOB, since_unix_micros INTEGER NOT NULL);
  CREATE TABLE IF NOT EXISTS undo_logs (segment INTEGER PRIMARY KEY, undo_bytes INTEGER NOT NULL);
  CREATE TABLE IF NOT EXISTS retentions (
    revision INTEGER PRIMARY KEY, keep INTEGER NOT NULL, persist INTEGER NOT NULL,
    evictable INTEGER NOT NULL);
  CREATE TABLE IF NOT EXISTS earlier_versions (
    revision INTEGER PRIMARY KEY, name BLOB NOT NULL, kind INTEGER NOT NULL,
    segment INTEGER NOT NULL, contents BLOB);
)";

std::uint64_t unix_micros(WallClock::time_point time) {
  return static_cast<std::uint64_t>(
      std::chrono::ceil<std::chrono::microseconds>(time.time_since_epoch()).count());
}

std::string serialized(const Contents& contents) {
  v1::Contents message;
  proto::encode(contents, message);
  return message.SerializeAsString();
}

void insert_segment(Database& database, const SegmentRecord& segment) {
  v1::GpuBuffer gpu;
  if (segment.gpu) proto::encode(*segment.gpu, gpu);
  database.run("INSERT INTO segments VALUES (?, ?, ?, ?, ?, ?)", segment.header.id,
               static_cast<std::uint64_t>(segment.kind), proto::encode_ticket(segment.ticket),
               segment.header.lock_count, segment.header.data_bytes, gpu.SerializeAsString());
  if (segment.header.undo_bytes == 0) return;
  database.run("INSERT INTO undo_logs VALUES (?, ?)", segment.header.id, segment.header.undo_bytes);
}

void insert_entry(Database& database, std::string_view name, std::uint64_t revision,
                  const EntryRecord& entry, const std::string& contents) {
  database.run("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", revision, name,
               static_cast<std::uint64_t>(entry.kind), entry.segment, contents);
  if (!entry.retention.seals()) return;
  database.run("REPLACE INTO retentions VALUES (?, ?, ?, ?)", revision, entry.retention.keep,
               std::uint64_t{entry.retention.persist}, std::uint64_t{entry.retention.evictable});
}

void remove_entry(Database& database, const Catalog::Rebinding& rebinding) {
  for (const std::uint64_t version : rebinding.dropped_versions)
    database.run("DELETE FROM earlier_versions WHERE revision = ?", version);
  if (rebinding.keeps_replaced) {
    database.run("REPLACE INTO earlier_versions SELECT * FROM entries WHERE revision = ?",
                 rebinding.replaced);
  }
  if (rebinding.was_sealed)
    database.run("DELETE FROM retentions WHERE revision = ?", rebinding.replaced);
  database.run("DELETE FROM entries WHERE revision = ?", rebinding.replaced);
}

void insert_change(Database& database, const Change& change) {
  database.run("REPLACE INTO changes VALUES (?, ?, ?)",
               change.revision % Catalog::kRememberedRequests, change.revision, change.request);
}

void insert_unbinding(Database& database, const Unbinding& unbinding) {
  database.run("REPLACE INTO unbindings VALUES (?, ?, ?, ?, ?)", unbinding.name_hash,
               unbinding.first_version, unbinding.revision, unbinding.segment,
               unbinding.lock_index);
}

void insert_pin(Database& database, const PinRecord& pin) {
  const Sender& sender = pin.sender;
  if (sender.session == 0) {
    return database.run("REPLACE INTO pins VALUES (?, ?, ?)", pin.id, pin.segment,
                        unix_micros(pin.expiry));
  }
  database.run("REPLACE INTO sent_pins VALUES (?, ?, ?, ?, ?, ?, ?, ?)", pin.id, pin.segment,
               unix_micros(pin.expiry), sender.session, sender.carrier,
               std::uint64_t{sender.is_needed_to_claim}, sender.name, unix_micros(pin.since));
}

// Only a new catalog gets the snapshot.
void prepare_tables(Database& database, const Snapshot& snapshot) {
  const bool is_new = database.query_integer("PRAGMA user_version") == 0;
  if (is_new) database.execute(kSchema);
  database.execute(kAdditions);
  if (!is_new) return;
  database.run("INSERT INTO store VALUES (?)", snapshot.store_id);
  for (const SegmentRecord& segment : snapshot.segments) insert_segment(database, segment);
  for (const auto& [name, entry] : snapshot.entries)
    insert_entry(database, name, entry.revision, entry, serialized(entry.contents));
  for (const auto& [name, entry] : snapshot.earlier_versions) {
    database.run("INSERT INTO earlier_versions VALUES (?, ?, ?, ?, ?)", entry.revision, name,
                 static_cast<std::uint64_t>(entry.kind), entry.segment, serialized(entry.contents));
  }
  for (const Change& change : snapshot.changes) insert_change(database, change);
  for (const Unbinding& unbinding : snapshot.unbindings) insert_unbinding(database, unbinding);
  for (const PinRecord& pin : snapshot.pins) insert_pin(database, pin);
  for (const shm::SegmentId id : snapshot.strays) database.run("INSERT INTO strays VALUES (?)", id);
  crash_point("a new catalog is written");
}

}  // namespace

Catalog::Catalog(const std::string& path, const Snapshot& snapshot)
    : file_(std::make_unique<CatalogFile>(
          path, [&](Database& database) { prepare_tables(database, snapshot); })),
      store_id_(snapshot.store_id),
      requests_(kRememberedRequests) {
  for (const Unbinding& unbinding : snapshot.unbindings) remember(unbinding);
  for (const auto& [revision, request] : snapshot.changes) remember(revision, request);
  const Progress progress = progress_of(snapshot);
  revision_ = progress.revision;
  entry_sum_ = progress.entry_sum;
  file_->acknowledge(progress);
}

Catalog::~Catalog() = default;

std::uint64_t Catalog::revision() {
  const MutexLock lock(mutex_);
  return revision_;
}

void Catalog::add_segment(const SegmentRecord& segment) {
  file_->add(kRowBytes, [&](Database& database) { insert_segment(database, segment); });
}

void Catalog::remove_segment(shm::SegmentId id) {
  file_->remove([&](Database& database) {
    database.run("DELETE FROM segments WHERE id = ?", id);
    database.run("DELETE FROM undo_logs WHERE segment = ?", id);
  });
}

void Catalog::add_pin(const PinRecord& pin) {
  file_->add(kRowBytes, [&](Database& database) { insert_pin(database, pin); });
}

void Catalog::remove_pin(const PinRecord& pin) {
  file_->remove([&](Database& database) {
    database.run(pin.sender.session == 0 ? "DELETE FROM pins WHERE id = ?"
                                         : "DELETE FROM sent_pins WHERE id = ?",
                 pin.id);
  });
}

std::uint64_t Catalog::change(std::span<const Rebinding> rebindings, RequestId request) {
  std::vector<std::string> contents;
  std::uint64_t added_bytes = 0;
  for (const Rebinding& each : rebindings) {
    contents.push_back(each.entry != nullptr ? serialized(each.entry->contents) : "");
    if (each.entry != nullptr) added_bytes += kRowBytes + each.name.size() + contents.back().size();
  }
  const MutexLock lock(mutex_);
  const std::uint64_t first = revision_ + 1;
  const std::uint64_t last = revision_ + rebindings.size();
  const std::vector<Unbinding> unbindings = unbindings_of(rebindings, last);
  std::optional<Unbinding> forgotten;
  if (!unbindings.empty() && first_versions_.size() >= kRememberedNames) {
    forgotten.emplace();
    for (const auto& [name_hash, version] : first_versions_)
      forgotten->first_version = std::max(forgotten->first_version, version);
  }
  // That of the entry which the i-th adds, or 0.
  const auto added = [&](std::size_t i) -> std::uint64_t {
    if (rebindings[i].entry == nullptr) return 0;
    return rebindings[i].has_own_revision ? rebindings[i].entry->revision : first + i;
  };
  const auto write = [&](Database& database) {
    if (forgotten) {
      database.run("DELETE FROM unbindings");
      insert_unbinding(database, *forgotten);
    }
    for (const Unbinding& unbinding : unbindings) insert_unbinding(database, unbinding);
    for (std::size_t i = 0; i < rebindings.size(); ++i) {
      const Rebinding& each = rebindings[i];
      if (each.replaced != 0) remove_entry(database, each);
      if (each.entry != nullptr)
        insert_entry(database, each.name, added(i), *each.entry, contents[i]);
    }
    insert_change(database, {last, request});
    crash_point("a change is written");
  };
  if (added_bytes != 0) {
    file_->add(added_bytes, std::cref(write));
  } else {
    file_->remove(std::cref(write));
  }
  crash_point("a change is committed");
  for (std::size_t i = 0; i < rebindings.size(); ++i)
    entry_sum_ += added(i) - rebindings[i].replaced;
  file_->acknowledge({last, entry_sum_});
  remember(last, request);
  if (forgotten) first_versions_ = {{kEveryName, forgotten->first_version}};
  for (const Unbinding& unbinding : unbindings) remember(unbinding);
  return last;
}

void Catalog::skip_to(std::uint64_t revision) {
  const MutexLock lock(mutex_);
  file_->remove([&](Database& database) { insert_change(database, {revision, 0}); });
  file_->acknowledge({revision, entry_sum_});
  remember(revision, 0);
}

// All have the change's last revision, by which the next daemon knows to repeat their marks.
std::vector<Unbinding> Catalog::unbindings_of(std::span<const Rebinding> rebindings,
                                              std::uint64_t revision) const {
  std::vector<Unbinding> unbindings;
  std::uint64_t next_unnamed = kNoName;
  for (const Rebinding& each : rebindings) {
    if (!each.unbinding) continue;
    Unbinding& unbinding = unbindings.emplace_back(*each.unbinding);
    unbinding.revision = revision;
    unbinding.name_hash = unbinding.first_version != 0 ? stable_hash(each.name) : next_unnamed++;
    if (unbinding.first_version != 0)
      unbinding.first_version =
          std::max(unbinding.first_version, first_version_of(unbinding.name_hash));
  }
  return unbindings;
}

std::uint64_t Catalog::first_version(std::string_view name) {
  const MutexLock lock(mutex_);
  return first_version_of(stable_hash(name));
}

// Names with one hash share a number, which makes it higher than need be and no worse.
std::uint64_t Catalog::first_version_of(std::uint64_t name_hash) const {
  std::uint64_t version = 0;
  for (const std::uint64_t key : {name_hash, kEveryName}) {
    if (first_versions_.contains(key)) version = std::max(version, first_versions_.at(key));
  }
  return version;
}

void Catalog::remember(const Unbinding& unbinding) {
  if (unbinding.first_version == 0) return;
  std::uint64_t& version = first_versions_[unbinding.name_hash];
  version = std::max(version, unbinding.first_version);
}

std::optional<std::uint64_t> Catalog::revision_made_by(RequestId request) {
  const MutexLock lock(mutex_);
  const auto found = revisions_.find(request);
  return found != revisions_.end() ? std::optional(found->second) : std::nullopt;
}

void Catalog::remember(std::uint64_t revision, RequestId request) {
  revision_ = std::max(revision_, revision);
  revisions_.erase(std::exchange(requests_[revision % kRememberedRequests], request));
  if (request != 0) revisions_[request] = revision;
}

}  // namespace tensord::server
