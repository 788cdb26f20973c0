// What a Store reports: its names and their changes, its memory, its locks and its pins.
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

struct Entry {
  std::string name;
  EntryKind kind = EntryKind::kTensor;
  std::uint64_t nbytes = 0;
  std::uint64_t member_count = 0;  // 1 for a tensor, and a channel's fields.
  DType dtype = DType::kFloat32;   // These two are for a tensor.
  Shape shape;
  std::string device;  // "cpu", or a GPU's UUID.
  bool lost = false;   // Its memory on a GPU went with an earlier daemon.
};

struct GpuStatus {
  std::string uuid;
  std::string name;  // The model.
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;
};

// Apart from `gpus`, the bytes are those of host memory.
struct Status {
  std::string version;  // The daemon's release.
  std::int64_t pid = 0;
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;      // All that is named or mapped, locks and slabs included.
  std::uint64_t unnamed_bytes = 0;   // Of that: unnamed, staged, or deleted but still mapped.
  std::uint64_t stranded_bytes = 0;  // Of that: left by deleted tensors in slabs that live on.
  std::uint64_t pooled_bytes = 0;    // Besides that: kept briefly for reuse.
  std::uint64_t tensor_count = 0;
  std::uint64_t bundle_count = 0;
  std::uint64_t channel_count = 0;
  std::uint64_t segment_count = 0;
  std::vector<GpuStatus> gpus;      // Those that the daemon sees.
  std::uint64_t deleted_bytes = 0;  // The part of unnamed_bytes that had a name.
  std::uint64_t store_id = 0;       // Differs between daemons, and lasts until a purge.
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

// What one process's unclaimed references keep: of one name, or of all that has none.
struct Pinned {
  std::string name;
  std::uint64_t nbytes = 0;  // With slabs and bundles whole. Others may hold them too.
  std::uint64_t reference_count = 0;
  std::string sender;  // As HeldLock::holder. Empty if it is unknown.
  bool sender_has_gone = false;
};

}  // namespace tensord
