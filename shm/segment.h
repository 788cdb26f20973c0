#pragma once

#include <memory>
#include <span>
#include <vector>

#include "os/mapping.h"
#include "shm/fd_protocol.h"
#include "shm/liveness.h"

namespace tensord::shm {

// Bytes of a segment's file. Every description that is handed to a client has a shared lock on the
// first two. The kernel joins locks on neighbours, so only even bytes are used.
inline constexpr std::uint64_t kInUseByte = 0;
inline constexpr std::uint64_t kHoldsAllByte = 2;  // See shm/holds.h.

// For people, it also has one on a byte for its process's pid: as the daemon sees that, which is 0
// from another pid namespace, and as the process itself does.
inline constexpr std::uint64_t kPeerPidBytes = std::uint64_t{1} << 32;
inline constexpr std::uint64_t kOwnPidBytes = std::uint64_t{2} << 32;
constexpr std::uint64_t numbered_byte(std::uint64_t first, std::uint32_t number) noexcept {
  return first + 2 * std::uint64_t{number};
}

// The numbers of the bytes from `first` on that other descriptions lock, in order.
std::vector<std::uint32_t> locked_numbers(int fd, std::uint64_t first);

// The header of a segment with room for that many locks and bytes. With `undo_bytes` it is atomic,
// and its log holds so many, or all of the data if that is less.
Header make_header(SegmentId id, std::uint32_t lock_count, std::uint64_t data_bytes,
                   std::uint64_t undo_bytes = 0);

std::uint64_t log_bytes(const Header& header) noexcept;

inline std::uint64_t file_bytes(const Header& header) noexcept {
  return header.data_offset + header.data_bytes + log_bytes(header);
}

// The lock that a storage with that index is under.
inline std::uint32_t lock_of(const Header& header, std::uint32_t lock_index) noexcept {
  return header.undo_bytes != 0 ? 0 : lock_index;
}

// Reads the header, and refuses a file that is not the whole segment `id` in a format that we know.
Header read_header(int fd, SegmentId id);

// What the daemon knows a segment by.
struct SegmentKey {
  SegmentId id = 0;
  Ticket ticket{};
  std::uint64_t store_id = 0;
};

// A data area that is not in the segment's file, but in a device's memory.
struct ExternalData {
  std::span<std::byte> bytes;
  std::chrono::microseconds grace;  // How long the device may go on writing for a dead process.
};

// Where a segment's data is. Only a store's is shared: the others show a field of a channel's slot,
// to its sender or to its receiver.
enum class Home { kStore, kSlot, kMessage };

// A segment mapped into this process. The control area is always writable, since readers lock too.
// Thread-safe. The daemon counts the memory as in use for as long as this object lives, here or in
// a forked child.
class Segment {
 public:
  // The caller may close `fd` afterwards.
  Segment(int fd, const SegmentKey& key, MapMode access, std::shared_ptr<Liveness> liveness,
          std::shared_ptr<const ExternalData> external = nullptr);

  // A segment of one lock, which no other process can reach. `owner` keeps `data` valid.
  Segment(Home home, std::span<std::byte> data, std::shared_ptr<void> owner,
          std::shared_ptr<Liveness> liveness, MapMode access = MapMode::kReadWrite);

  Home home() const noexcept { return home_; }
  SegmentId id() const noexcept { return header_.id; }
  const Header& header() const noexcept { return header_; }
  const SegmentKey& key() const noexcept { return key_; }
  std::uint64_t data_offset() const noexcept { return header_.data_offset; }
  MapMode access() const noexcept { return access_; }
  const std::shared_ptr<Liveness>& shared_liveness() const noexcept { return liveness_; }
  Liveness& liveness() const noexcept { return *liveness_; }
  std::span<std::byte> data() const noexcept { return data_; }
  std::span<std::byte> control() const noexcept { return control_; }
  const ExternalData* external() const noexcept { return external_.get(); }

  bool is_table() const noexcept { return header_.format_version == kTableFormat; }
  bool is_atomic() const noexcept { return header_.undo_bytes != 0; }
  // Empty unless it is atomic. The data lies before it, and is writable there whatever the access.
  std::span<std::byte> log() const noexcept { return log_; }

  std::uint32_t lock_count() const noexcept { return header_.lock_count; }
  LockCell& cell(std::uint32_t index) const noexcept {
    return reinterpret_cast<LockCell*>(control_.data() + kLocksOffset)[index];
  }
  // For a walk over all cells: the next index, but past the holes of a sparse slab, where a look
  // would allocate memory.
  std::uint32_t next_cell(std::uint32_t index) const noexcept;
  std::span<ReaderRecord> readers() const noexcept {
    return {reinterpret_cast<ReaderRecord*>(control_.data() + kReadersOffset), kReaderRecords};
  }

  std::uint32_t retired() const noexcept;  // A Retirement, or 0.

  // Whether its bundle's name still stands for it, as that version.
  bool is_bound_as(std::uint64_t version) const noexcept;

  bool is_sealed() const noexcept {
    return std::atomic_ref(shared_header().format_version).load() == kSealedFormat;
  }

  // For a writable mapping on the host, of what has been sealed since: views of it stay valid, but
  // what is written through them is seen by nobody else. `fd` is the segment's file.
  void make_writes_private(int fd) const;

  // Whether the header's epoch has been raised since this mapping was made.
  bool is_void() const noexcept;

 private:
  Header& shared_header() const noexcept { return *reinterpret_cast<Header*>(control_.data()); }

  Header header_;  // A checked copy: anyone can write to the shared one.
  SegmentKey key_;
  MapMode access_;
  std::shared_ptr<Liveness> liveness_;
  Home home_ = Home::kStore;
  Mapping mapped_control_;  // With the rest, if that is writable or atomic.
  Mapping mapped_data_;
  std::shared_ptr<void> private_memory_;
  std::shared_ptr<const ExternalData> external_;  // Let go of while the daemon still sees us here.
  std::span<std::byte> control_;
  std::span<std::byte> data_;
  std::span<std::byte> log_;
};

}  // namespace tensord::shm
