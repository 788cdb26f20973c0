// What a Store reports: its names and their changes, its memory, its locks and its holders.
#pragma once

#include <tensord/dtype.h>
#include <tensord/entry_kind.h>
#include <tensord/shape.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace tensord {

enum class EventType { kCreated = 1, kPublished = 2, kDeleted = 3 };

struct Event {
  EventType type = EventType::kCreated;
  std::string name;
  std::uint64_t revision = 0;  // For a publication, the bundle's version.
};

// A newer daemon may list a kind or a dtype that this library does not know. It is then 0.
struct Entry {
  std::string name;
  EntryKind kind = EntryKind::kTensor;
  std::uint64_t nbytes = 0;
  std::uint64_t member_count = 0;  // 1 for a tensor, and a channel's or a table's fields.
  DType dtype = DType::kFloat32;   // These two are for a tensor.
  Shape shape;
  std::string device;  // "cpu", or a GPU's UUID.
  bool lost = false;   // Its memory on a GPU went with an earlier daemon.
  bool atomic = false;
  std::uint64_t undo_bytes = 0;  // If so, the most that one write may change.
  std::int64_t keep = 1;         // These three are as in PublishOptions.
  bool persist = false;
  bool evictable = false;
  std::uint64_t disk_version = 0;  // The one that a reboot would leave, or 0.
  bool only_on_disk = false;       // It takes no memory, and is read back when it is opened.
  std::uint64_t row_count = 0;     // For a table, whose `nbytes` is all the memory that it takes.
};

struct GpuStatus {
  std::string uuid;
  std::string name;  // The model.
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;
};

// What it is that someone holds.
enum class Held {
  kNamed = 1,
  kDeleted = 2,  // Or replaced.
  kUnnamed = 3,  // Or staged.
  kSlabs = 4,    // Whole slabs, where it is not known which of their small tensors.
};

TENSORD_API std::string_view to_string(Held state) noexcept;

// What one process maps, or what its unclaimed references keep: of one name, or of all that has
// none.
struct Holder {
  std::string name;  // Empty if it has none, or if an earlier daemon deleted it.
  Held state = Held::kNamed;
  std::uint64_t nbytes = 0;           // With bundles whole. Others may hold the same bytes.
  std::uint64_t reference_count = 0;  // 0 for mappings.
  std::int64_t pid = 0;               // 0 if it is unknown.
  std::string process;                // As HeldLock::holder. Empty if it is unknown.
  bool has_gone = false;              // Its mappings are then a forked child's.
};

// Apart from `gpus` and `holders`, the bytes are those of host memory.
struct Status {
  std::string version;  // The daemon's release.
  std::int64_t pid = 0;
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;      // All that is named or mapped, locks and slabs included.
  std::uint64_t unnamed_bytes = 0;   // Of that: unnamed, staged, or deleted but still mapped.
  std::uint64_t stranded_bytes = 0;  // Of that: left in slabs by tensors that have gone.
  std::uint64_t pooled_bytes = 0;    // Besides that: freed, and kept for reuse.
  std::uint64_t tensor_count = 0;
  std::uint64_t bundle_count = 0;
  std::uint64_t channel_count = 0;
  std::uint64_t segment_count = 0;
  std::vector<GpuStatus> gpus;      // Those that the daemon sees.
  std::uint64_t deleted_bytes = 0;  // The part of unnamed_bytes that had a name.
  std::uint64_t store_id = 0;       // Differs between daemons, and lasts until a purge.
  std::uint64_t pinned_bytes = 0;   // The part of unnamed_bytes that references keep.
  // Names, keys, shapes and metadata. They count against the limit beside used_bytes.
  std::uint64_t description_bytes = 0;
  std::vector<Holder> holders;  // The ten largest, of what has no name.
  // These four change by themselves.
  std::uint64_t daemon_bytes = 0;   // The daemon's own resident memory.
  std::uint64_t catalog_bytes = 0;  // With daemon_bytes, it has the descriptions.
  std::uint64_t shm_free_bytes = 0;
  std::uint64_t shm_others_bytes = 0;  // What other programs and stores have of /dev/shm.
  std::uint64_t earlier_bytes = 0;     // The part of used_bytes that is earlier versions.
  std::string data_dir{};              // The daemon's --data-dir, if it has one.
  std::uint64_t disk_bytes = 0;        // The bundles' files there.
  std::uint64_t table_count = 0;
};

// One holder's lock on a tensor, or on members of a bundle.
struct HeldLock {
  std::string name;
  std::string key;  // For a bundle: one of those members.
  std::uint64_t storage_count = 0;
  bool write = false;
  std::string holder;  // For people, such as: pid 4711 ("trainer").
  std::chrono::seconds held_for{};
};

// Both lists are in the order of the names, and end after 1,000 items.
struct LockReport {
  std::vector<HeldLock> held;
  std::vector<std::string> torn;  // NAME or NAME:KEY.
  bool truncated = false;
};

}  // namespace tensord
