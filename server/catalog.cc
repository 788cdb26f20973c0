#include "server/catalog.h"

#include <spdlog/spdlog.h>

#include "core/fail.h"
#include "core/random.h"
#include "proto/convert.h"
#include "shm/segment.h"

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
  PRAGMA user_version = 1;
)";

std::uint64_t query_integer(sqlite::Database& database, const char* sql) {
  sqlite::Statement query(database, sql);
  if (!query.next_row()) fail(ErrorCode::kUnavailable, "the catalog is damaged: no row for ", sql);
  return query.integer(0);
}

// Returns the store's id.
std::uint64_t prepare(sqlite::Database& database, const std::string& path) {
  database.execute("PRAGMA locking_mode = EXCLUSIVE");
  const std::uint64_t version = query_integer(database, "PRAGMA user_version");
  if (version > Catalog::kFormatVersion) {
    fail(ErrorCode::kUnsupported, "the catalog ", path, " has format ", version,
         " but this release reads up to ", Catalog::kFormatVersion, "; upgrade tensord");
  }
  database.execute(kSettings);
  if (version == 0) {
    database.execute(kSchema);
    sqlite::Statement(database, "INSERT INTO store VALUES (?)").run(random_u64());
    database.execute("COMMIT");
  }
  return query_integer(database, "SELECT id FROM store");
}

}  // namespace

Catalog::Catalog(const std::string& path)
    : database_(path), store_id_(prepare(database_, path)), requests_(kRememberedRequests) {
  sqlite::Statement changes(database_, "SELECT revision, request_id FROM changes");
  while (changes.next_row()) remember(changes.integer(0), changes.integer(1));
}

std::uint64_t Catalog::revision() {
  const std::lock_guard lock(mutex_);
  return revision_;
}

std::vector<SegmentRecord> Catalog::segments() {
  const std::lock_guard lock(mutex_);
  std::vector<SegmentRecord> segments;
  sqlite::Statement rows(database_,
                         "SELECT id, kind, ticket, slot_count, data_bytes, gpu FROM segments");
  while (rows.next_row()) {
    segments.push_back(
        {static_cast<SegmentKind>(rows.integer(1)), proto::decode_ticket(rows.bytes(2)),
         shm::make_header(rows.integer(0), static_cast<std::uint32_t>(rows.integer(3)),
                          rows.integer(4))});
    if (v1::GpuBuffer gpu; gpu.ParseFromString(rows.bytes(5)) && gpu.byte_size() != 0)
      segments.back().gpu = proto::decode(gpu);
  }
  return segments;
}

void Catalog::add_segment(const SegmentRecord& segment) {
  v1::GpuBuffer gpu;
  if (segment.gpu) proto::encode(*segment.gpu, gpu);
  const std::lock_guard lock(mutex_);
  insert_segment_.run(segment.header.id, static_cast<std::uint64_t>(segment.kind),
                      proto::encode_ticket(segment.ticket), segment.header.slot_count,
                      segment.header.data_bytes, gpu.SerializeAsString());
}

void Catalog::remove_segment(shm::SegmentId id) {
  const std::lock_guard lock(mutex_);
  delete_segment_.run(id);
}

std::vector<PinRecord> Catalog::pins() {
  const std::lock_guard lock(mutex_);
  std::vector<PinRecord> pins;
  sqlite::Statement rows(database_, "SELECT id, segment, expiry_unix_micros FROM pins");
  while (rows.next_row()) {
    pins.push_back({rows.integer(0), rows.integer(1),
                    WallClock::time_point(std::chrono::microseconds(rows.integer(2)))});
  }
  return pins;
}

void Catalog::add_pin(const PinRecord& pin) {
  const auto expiry = std::chrono::ceil<std::chrono::microseconds>(pin.expiry.time_since_epoch());
  const std::lock_guard lock(mutex_);
  insert_pin_.run(pin.id, pin.segment, static_cast<std::uint64_t>(expiry.count()));
}

void Catalog::remove_pin(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  delete_pin_.run(id);
}

void Catalog::for_each_entry(const std::function<void(std::string, EntryRecord)>& visit) {
  const std::lock_guard lock(mutex_);
  sqlite::Statement rows(database_, "SELECT name, kind, revision, segment, contents FROM entries");
  for (v1::Contents contents; rows.next_row();) {
    try {
      if (!contents.ParseFromString(rows.bytes(4))) fail_invalid("its record is unreadable");
      visit(rows.bytes(0), {static_cast<EntryKind>(rows.integer(1)), rows.integer(2),
                            rows.integer(3), proto::decode(contents)});
    } catch (const Error& error) {
      spdlog::error("cannot serve {}: {}", quote(rows.bytes(0)), error.what());
    }
  }
}

std::uint64_t Catalog::change(std::string_view name, std::uint64_t replaced,
                              const EntryRecord* entry, RequestId request) {
  v1::Contents contents;
  if (entry != nullptr) proto::encode(entry->contents, contents);
  const std::lock_guard lock(mutex_);
  const std::uint64_t revision = revision_ + 1;
  begin_.run();
  try {
    if (replaced != 0) delete_entry_.run(replaced);
    if (entry != nullptr) {
      insert_entry_.run(revision, name, static_cast<std::uint64_t>(entry->kind), entry->segment,
                        contents.SerializeAsString());
    }
    insert_change_.run(revision % kRememberedRequests, revision, request);
    commit_.run();
  } catch (...) {
    if (database_.in_transaction()) rollback_.run();  // Some failures roll back by themselves.
    throw;
  }
  remember(revision, request);
  return revision;
}

std::optional<std::uint64_t> Catalog::revision_made_by(RequestId request) {
  const std::lock_guard lock(mutex_);
  const auto found = revisions_.find(request);
  return found != revisions_.end() ? std::optional(found->second) : std::nullopt;
}

void Catalog::remember(std::uint64_t revision, RequestId request) {
  revision_ = std::max(revision_, revision);
  revisions_.erase(std::exchange(requests_[revision % kRememberedRequests], request));
  if (request != 0) revisions_[request] = revision;
}

}  // namespace tensord::server
