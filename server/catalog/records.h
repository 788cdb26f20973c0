// What the catalog stores. The numbers of SegmentKind and EntryKind are part of its format.
#pragma once

#include <tensord/entry_kind.h>

#include <chrono>
#include <optional>
#include <string>

#include "core/contents.h"
#include "core/gpu_buffer.h"
#include "core/retention.h"
#include "shm/fd_protocol.h"

namespace tensord::server {

enum class SegmentKind {
  kTensor = 1,
  kBundle = 2,
  kNamedSlab = 3,
  kUnnamedSlab = 4,
  kChannel = 5,
  kTable = 6,
  kBroadcast = 7,
};

struct SegmentRecord {
  SegmentKind kind = SegmentKind::kTensor;
  shm::Ticket ticket{};
  shm::Header header;
  std::optional<GpuBuffer> gpu{};  // If set, the data is there, and the file has only the locks.

  bool is_slab() const noexcept {
    return kind == SegmentKind::kNamedSlab || kind == SegmentKind::kUnnamedSlab;
  }
  bool is_table() const noexcept { return kind == SegmentKind::kTable; }
  bool is_channel() const noexcept {
    return kind == SegmentKind::kChannel || kind == SegmentKind::kBroadcast;
  }
  std::uint64_t data_bytes() const noexcept { return gpu ? gpu->bytes : header.data_bytes; }
  std::uint64_t alignment() const noexcept { return gpu ? kGpuAlignment : kStorageAlignment; }
};

struct EntryRecord {
  EntryKind kind = EntryKind::kTensor;
  std::uint64_t revision = 0;
  shm::SegmentId segment = 0;
  Contents contents;
  Retention retention{};
};

// Unlike the steady clock, it means the same to the next daemon in any namespace.
using WallClock = std::chrono::system_clock;

// The process that has sent a reference, as in tensord.v1.Sender.
struct Sender {
  shm::SessionId session = 0;  // 0 if it is unknown.
  std::uint64_t carrier = 0;
  bool is_needed_to_claim = false;
  std::string name{};
};

struct PinRecord {
  std::uint64_t id = 0;
  shm::SegmentId segment = 0;
  WallClock::time_point expiry;
  Sender sender{};
  WallClock::time_point since{};  // Kept only with a sender.
};

using RequestId = std::uint64_t;  // 0 if the client gave none.

struct Change {
  std::uint64_t revision = 0;
  RequestId request = 0;
};

// The last time that a name was deleted or rebound.
struct Unbinding {
  std::uint64_t name_hash = 0;      // kEveryName stands in for those that have been forgotten.
  std::uint64_t first_version = 0;  // Where the versions of the name's next tensors start.
  std::uint64_t revision = 0;
  // What lost the name.
  shm::SegmentId segment = 0;
  std::uint32_t lock_index = 0;
};

inline constexpr std::uint64_t kEveryName = 0;
// Those that raise no version are numbered from this one on, in each change.
inline constexpr std::uint64_t kNoName = 1;

// What a revision or a version jumps to when the latest is lost. No counter keeps up with the
// clock.
inline std::uint64_t above_lost_counts() {
  const auto now = WallClock::now().time_since_epoch();
  return static_cast<std::uint64_t>(std::chrono::floor<std::chrono::microseconds>(now).count());
}

// All of a catalog.
struct Snapshot {
  std::uint64_t store_id = 0;
  std::vector<SegmentRecord> segments;
  std::vector<std::pair<std::string, EntryRecord>> entries;
  // Oldest first. Each name is that of a sealed entry.
  std::vector<std::pair<std::string, EntryRecord>> earlier_versions;
  std::vector<Change> changes;
  std::vector<Unbinding> unbindings;
  std::vector<PinRecord> pins;
  std::vector<shm::SegmentId> strays;  // Files whose records were lost. They are never removed.
};

}  // namespace tensord::server
