#include "server/catalog/catalog.h"

#include <fcntl.h>

#include "core/names.h"
#include "os/crash_point.h"
#include "os/file.h"
#include "proto/convert.h"

namespace tensord::server {
namespace {

// The log is kept short because it takes room on the tmpfs, and pages small because each commit
// copies whole ones into it. Syncing a tmpfs would achieve nothing.
constexpr const char* kSettings = R"(
  PRAGMA page_size = 1024;
  PRAGMA journal_mode = WAL;
  PRAGMA synchronous = OFF;
  PRAGMA secure_delete = OFF;
  PRAGMA wal_autocheckpoint = 500;
  PRAGMA journal_size_limit = 1048576;
)";

// `contents` is a tensord.v1.Contents message, and `gpu` a GpuBuffer or empty.
// `changes` is a ring of the latest revisions.
constexpr const char* kSchema = R"(
  BEGIN;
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
// `sent_pins` has the pins that have a sender.
constexpr const char* kAdditions = R"(
  CREATE TABLE IF NOT EXISTS unbindings (
    name_hash INTEGER PRIMARY KEY, first_version INTEGER NOT NULL, revision INTEGER NOT NULL,
    segment INTEGER NOT NULL, lock_index INTEGER NOT NULL);
  CREATE TABLE IF NOT EXISTS sent_pins (
    id INTEGER PRIMARY KEY, segment INTEGER NOT NULL, expiry_unix_micros INTEGER NOT NULL,
    session INTEGER NOT NULL, carrier INTEGER NOT NULL, is_needed_to_claim INTEGER NOT NULL,
    name BLOB, since_unix_micros INTEGER NOT NULL);
)";

// So that a deletion can be recorded when others have filled the tmpfs. Best effort. SQLite has no
// locks on this file, so closing it releases none.
void reserve_log(const std::string& path) {
  constexpr off_t kLogBytes = 1 << 20;
  const Fd log(::open((path + "-wal").c_str(), O_WRONLY | O_CLOEXEC));
  if (log) fallocate(log.get(), FALLOC_FL_KEEP_SIZE, 0, kLogBytes);
}

// A new catalog is left in its first transaction.
sqlite::Database open(const std::string& path) {
  sqlite::Database database(path);
  database.execute(kSettings);
  if (database.query_integer("PRAGMA user_version") == 0) database.execute(kSchema);
  database.execute(kAdditions);
  reserve_log(path);
  return database;
}

std::uint64_t unix_micros(WallClock::time_point time) {
  return static_cast<std::uint64_t>(
      std::chrono::ceil<std::chrono::microseconds>(time.time_since_epoch()).count());
}

std::string serialized(const Contents& contents) {
  v1::Contents message;
  proto::encode(contents, message);
  return message.SerializeAsString();
}

}  // namespace

Catalog::Catalog(const std::string& path, const Snapshot& snapshot)
    : database_(open(path)), store_id_(snapshot.store_id), requests_(kRememberedRequests) {
  for (const Unbinding& unbinding : snapshot.unbindings) remember(unbinding);
  if (database_.in_transaction()) write(snapshot);
  for (const auto& [revision, request] : snapshot.changes) remember(revision, request);
  for (const auto& [name, entry] : snapshot.entries)
    revision_ = std::max(revision_, entry.revision);
}

void Catalog::write(const Snapshot& snapshot) {
  sqlite::Statement(database_, "INSERT INTO store VALUES (?)").run(snapshot.store_id);
  for (const SegmentRecord& segment : snapshot.segments) add_segment(segment);
  for (const auto& [name, entry] : snapshot.entries)
    insert(name, entry.revision, entry, serialized(entry.contents));
  for (const auto& [revision, request] : snapshot.changes)
    insert_change_.run(revision % kRememberedRequests, revision, request);
  for (const Unbinding& unbinding : snapshot.unbindings) insert(unbinding);
  for (const PinRecord& pin : snapshot.pins) add_pin(pin);
  sqlite::Statement insert_stray(database_, "INSERT INTO strays VALUES (?)");
  for (const shm::SegmentId id : snapshot.strays) insert_stray.run(id);
  crash_point("a new catalog is written");
  commit_.run();
}

void Catalog::insert(std::string_view name, std::uint64_t revision, const EntryRecord& entry,
                     const std::string& contents) {
  insert_entry_.run(revision, name, static_cast<std::uint64_t>(entry.kind), entry.segment,
                    contents);
}

void Catalog::insert(const Unbinding& unbinding) {
  insert_unbinding_.run(unbinding.name_hash, unbinding.first_version, unbinding.revision,
                        unbinding.segment, unbinding.lock_index);
}

std::uint64_t Catalog::revision() {
  const MutexLock lock(mutex_);
  return revision_;
}

void Catalog::add_segment(const SegmentRecord& segment) {
  v1::GpuBuffer gpu;
  if (segment.gpu) proto::encode(*segment.gpu, gpu);
  const MutexLock lock(mutex_);
  insert_segment_.run(segment.header.id, static_cast<std::uint64_t>(segment.kind),
                      proto::encode_ticket(segment.ticket), segment.header.lock_count,
                      segment.header.data_bytes, gpu.SerializeAsString());
}

void Catalog::remove_segment(shm::SegmentId id) {
  const MutexLock lock(mutex_);
  delete_segment_.run(id);
}

void Catalog::add_pin(const PinRecord& pin) {
  const Sender& sender = pin.sender;
  const MutexLock lock(mutex_);
  if (sender.session == 0) return insert_pin_.run(pin.id, pin.segment, unix_micros(pin.expiry));
  insert_sent_pin_.run(pin.id, pin.segment, unix_micros(pin.expiry), sender.session, sender.carrier,
                       std::uint64_t{sender.is_needed_to_claim}, sender.name,
                       unix_micros(pin.since));
}

void Catalog::remove_pin(const PinRecord& pin) {
  const MutexLock lock(mutex_);
  (pin.sender.session == 0 ? delete_pin_ : delete_sent_pin_).run(pin.id);
}

std::uint64_t Catalog::change(std::string_view name, std::uint64_t replaced,
                              const EntryRecord* entry, RequestId request,
                              std::optional<Unbinding> unbinding) {
  const std::string contents = entry != nullptr ? serialized(entry->contents) : "";
  const MutexLock lock(mutex_);
  const std::uint64_t revision = revision_ + 1;
  std::optional<Unbinding> forgotten;
  if (unbinding) {
    unbinding->name_hash = unbinding->first_version != 0 ? stable_hash(name) : kNoName;
    unbinding->first_version =
        std::max(unbinding->first_version, first_version_of(unbinding->name_hash));
    unbinding->revision = revision;
    if (first_versions_.size() >= kRememberedNames) {
      forgotten.emplace();
      for (const auto& [name_hash, version] : first_versions_)
        forgotten->first_version = std::max(forgotten->first_version, version);
    }
  }
  begin_.run();
  try {
    if (forgotten) {
      delete_unbindings_.run();
      insert(*forgotten);
    }
    if (unbinding) insert(*unbinding);
    if (replaced != 0) delete_entry_.run(replaced);
    if (entry != nullptr) insert(name, revision, *entry, contents);
    insert_change_.run(revision % kRememberedRequests, revision, request);
    crash_point("a change is written");
    commit_.run();
  } catch (...) {
    if (database_.in_transaction()) rollback_.run();  // Some failures roll back by themselves.
    throw;
  }
  crash_point("a change is committed");
  remember(revision, request);
  if (forgotten) first_versions_ = {{kEveryName, forgotten->first_version}};
  if (unbinding) remember(*unbinding);
  return revision;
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
