#include "server/catalog/catalog_reader.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "core/fail.h"
#include "core/names.h"
#include "proto/convert.h"
#include "server/catalog/catalog.h"
#include "server/catalog/catalog_file.h"
#include "server/catalog/entry_checks.h"
#include "shm/segment.h"

namespace tensord::server {
namespace {

using Row = sqlite::Statement;

SegmentRecord to_segment(const Row& row) {
  const std::uint64_t kind = row.integer(1);
  if (kind == 0 || kind > static_cast<std::uint64_t>(SegmentKind::kBroadcast) ||
      row.integer(3) > shm::kMaxLocks || row.integer(4) > kMaxBytes)
    fail_invalid("its kind or size is impossible");
  SegmentRecord segment{
      static_cast<SegmentKind>(kind), proto::decode_ticket(row.bytes(2)),
      shm::make_header(row.integer(0), static_cast<std::uint32_t>(row.integer(3)), row.integer(4))};
  if (segment.is_table()) segment.header.format_version = shm::kTableFormat;
  if (segment.kind == SegmentKind::kBroadcast)
    segment.header.format_version = shm::kBroadcastFormat;
  v1::GpuBuffer gpu;
  if (!gpu.ParseFromString(row.bytes(5))) fail_invalid("its record is unreadable");
  if (gpu.byte_size() != 0) segment.gpu = proto::decode(gpu);
  return segment;
}

WallClock::time_point to_time(std::uint64_t unix_micros) {
  constexpr std::uint64_t kLatest = INT64_MAX / 1000;  // That the clock can hold.
  return WallClock::time_point(std::chrono::microseconds(std::min(unix_micros, kLatest)));
}

class Reader {
 public:
  explicit Reader(const std::string& path) : database_(path, sqlite::Database::kLeaveAlone) {}

  Reading read() && {
    try {
      if (read_identity()) read_tables();
    } catch (const sqlite::Damaged& error) {
      result_.problems.emplace_back(error.what());
    }
    return std::move(result_);
  }

 private:
  // False if there is no more to read.
  bool read_identity() {
    const std::uint64_t version = database_.query_integer("PRAGMA user_version");
    result_.is_blank =
        version == 0 && database_.query_integer("SELECT count(*) FROM sqlite_master") == 0;
    if (version > Catalog::kFormat) {
      result_.problems.push_back(str_cat("it has format ", version,
                                         " but this release reads up to ", Catalog::kFormat,
                                         "; upgrade tensord"));
      return false;
    }
    if (result_.is_blank) return false;
    if (version == 0) result_.problems.emplace_back("its format number is gone");
    result_.snapshot.store_id = database_.query_integer("SELECT id FROM store");
    return true;
  }

  void read_tables() {
    Snapshot& snapshot = result_.snapshot;
    scan("SELECT id, kind, ticket, slot_count, data_bytes, gpu FROM segments", [&](const Row& row) {
      snapshot.segments.push_back(
          with_context("segment " + format_hex(row.integer(0)), [&] { return to_segment(row); }));
      positions_.emplace(row.integer(0), snapshot.segments.size() - 1);
    });
    if (has_table("undo_logs")) {
      scan("SELECT segment, undo_bytes FROM undo_logs", [&](const Row& row) {
        if (!positions_.contains(row.integer(0))) return;
        shm::Header& header = snapshot.segments[positions_[row.integer(0)]].header;
        header = shm::make_header(header.id, header.lock_count, header.data_bytes, row.integer(1));
      });
    }
    scan("SELECT revision, name, kind, segment, contents FROM entries", [&](const Row& row) {
      std::string name = row.bytes(1);
      with_context([&] { return "cannot serve " + quote(name); },
                   [&] {
                     EntryRecord entry = to_entry(name, row);
                     snapshot.entries.emplace_back(std::move(name), std::move(entry));
                   });
    });
    drop_repeated_names();
    if (has_table("retentions")) read_versions();
    scan("SELECT position, revision, request_id FROM changes", [&](const Row& row) {
      snapshot.changes.push_back({row.integer(1), row.integer(2)});
    });
    if (has_table("unbindings")) {
      scan("SELECT name_hash, first_version, revision, segment, lock_index FROM unbindings",
           [&](const Row& row) {
             snapshot.unbindings.push_back({row.integer(0), row.integer(1), row.integer(2),
                                            row.integer(3),
                                            static_cast<std::uint32_t>(row.integer(4))});
           });
    }
    scan("SELECT id, segment, expiry_unix_micros FROM pins", [&](const Row& row) {
      snapshot.pins.push_back({row.integer(0), row.integer(1), to_time(row.integer(2))});
    });
    if (has_table("sent_pins")) {
      scan(
          "SELECT id, segment, expiry_unix_micros, session, carrier, is_needed_to_claim, name, "
          "since_unix_micros FROM sent_pins",
          [&](const Row& row) {
            snapshot.pins.push_back(
                {row.integer(0),
                 row.integer(1),
                 to_time(row.integer(2)),
                 {row.integer(3), row.integer(4), row.integer(5) != 0, row.bytes(6)},
                 to_time(row.integer(7))});
          });
    }
    scan("SELECT id FROM strays",
         [&](const Row& row) { snapshot.strays.push_back(row.integer(0)); });
    if (Row check(database_, "PRAGMA quick_check(1)"); check.next_row() && check.bytes(0) != "ok")
      result_.problems.push_back(quote(check.bytes(0)));
  }

  // By sorting their hashes, since a set of a million names would take a fifth of a restart.
  void drop_repeated_names() {
    auto& entries = result_.snapshot.entries;
    std::vector<std::pair<std::size_t, std::size_t>> order;  // Hashes and positions.
    order.reserve(entries.size());
    for (const auto& [name, entry] : entries)
      order.emplace_back(std::hash<std::string>()(name), order.size());
    std::ranges::sort(order, [&](const auto& a, const auto& b) {
      return a.first != b.first ? a.first < b.first
                                : std::tie(entries[a.second].first, a.second) <
                                      std::tie(entries[b.second].first, b.second);
    });
    for (std::size_t i = order.size(); i-- > 1;) {
      std::string& name = entries[order[i].second].first;
      if (order[i].first != order[i - 1].first || name != entries[order[i - 1].second].first)
        continue;
      result_.problems.push_back(
          str_cat("cannot serve ", quote(name), ": the name is there twice"));
      name.clear();
    }
    std::erase_if(entries, [](const auto& named) { return named.first.empty(); });
  }

  EntryRecord to_entry(const std::string& name, const Row& row) {
    check_name(name);
    if (!contents_.ParseFromString(row.bytes(4))) fail_invalid("its record is unreadable");
    EntryRecord entry{static_cast<EntryKind>(row.integer(2)), row.integer(0), row.integer(3),
                      proto::decode(contents_)};
    if (!positions_.contains(entry.segment)) fail_invalid("the record of its segment is gone");
    check_entry(entry, result_.snapshot.segments[positions_[entry.segment]]);
    return entry;
  }

  // Rows that belong to no entry are passed by: a daemon that does not know these tables leaves
  // some.
  void read_versions() {
    Snapshot& snapshot = result_.snapshot;
    std::unordered_map<std::uint64_t, Retention> retentions;
    scan("SELECT revision, keep, persist, evictable FROM retentions", [&](const Row& row) {
      retentions[row.integer(0)] = {checked_keep(static_cast<std::int64_t>(row.integer(1))),
                                    row.integer(2) != 0, row.integer(3) != 0};
    });
    std::unordered_set<std::string> keeping;
    for (auto& [name, entry] : snapshot.entries) {
      if (entry.kind != EntryKind::kBundle || !retentions.contains(entry.revision)) continue;
      entry.retention = retentions[entry.revision];
      if (entry.retention.keep > 1) keeping.insert(name);
    }
    scan("SELECT revision, name, kind, segment, contents FROM earlier_versions ORDER BY revision",
         [&](const Row& row) {
           const std::string name = row.bytes(1);
           if (!keeping.contains(name) || !positions_.contains(row.integer(3))) return;
           with_context(str_cat("cannot serve version ", row.integer(0), " of ", quote(name)),
                        [&] { snapshot.earlier_versions.emplace_back(name, to_entry(name, row)); });
         });
  }

  bool has_table(std::string_view name) {
    const std::string query =
        str_cat("SELECT count(*) FROM sqlite_master WHERE name = '", name, "'");
    return database_.query_integer(query.c_str()) != 0;
  }

  // Up to the first bad page. The first column is the key, which damage can repeat. Otherwise the
  // keys rise.
  void scan(const char* query, const std::function<void(const Row&)>& visit) {
    std::vector<std::int64_t> rising;
    std::unordered_set<std::int64_t> others;
    const auto is_new = [&](std::int64_t key) {
      if (!rising.empty() && key <= rising.back())
        return !std::ranges::binary_search(rising, key) && others.insert(key).second;
      rising.push_back(key);
      return true;
    };
    try {
      for (Row row(database_, query); row.next_row();) {
        try {
          if (is_new(static_cast<std::int64_t>(row.integer(0)))) visit(row);
        } catch (const Error& error) {
          result_.problems.emplace_back(error.what());
        }
      }
    } catch (const sqlite::Damaged& error) {
      result_.problems.emplace_back(error.what());
    }
  }

  sqlite::Database database_;
  Reading result_;
  std::unordered_map<shm::SegmentId, std::size_t> positions_;  // In the snapshot's segments.
  v1::Contents contents_;                                      // Its memory serves every row.
};

}  // namespace

Reading read_catalog(const std::string& path) {
  Reading reading = Reader(path).read();
  if (reading.is_blank || !reading.problems.empty()) return reading;
  // SQLite takes a log that has lost its end for one that a crash interrupted, and says nothing.
  const Progress found = progress_of(reading.snapshot);
  const Progress known = read_progress(path);
  if (found.revision < known.revision ||
      (found.revision == known.revision && found.entry_sum != known.entry_sum)) {
    reading.problems.push_back(str_cat("it lacks some of the changes up to revision ",
                                       known.revision, ", and ends at ", found.revision, "; ", path,
                                       "-wal was removed, cut short or damaged"));
  }
  return reading;
}

}  // namespace tensord::server
