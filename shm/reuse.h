// Marks that let a client keep the segment of an unnamed tensor that it has dropped, and put its
// next tensor there without a call, while the daemon stays free to take the memory back.
//
// Only a client that knows itself to be the segment's sole user sets `idle`. After each change to
// `idle` it looks at `allowed`, and unmaps the segment if that is gone. The daemon clears
// `allowed`, and then frees the data if it sees `idle`. So one of them sees the other.
#pragma once

#include <chrono>

#include "shm/format.h"

namespace tensord::shm {

// For how long after its allocation a storage may be used again.
inline constexpr std::chrono::seconds kReuseTime{1};

// Each is kMarked or 0. A daemon that knows nothing of them thus allows nothing.
struct ReuseMarks {
  static constexpr std::uint32_t kMarked = 0x73756572;

  std::uint32_t allowed = 0;  // The daemon's. It is set before the client maps it, and only then.
  std::uint32_t idle = 0;     // The client's: no tensor is in it.
};

// In the padding after the only lock cell.
inline constexpr std::uint64_t kReuseOffset = kLocksOffset + sizeof(LockCell);

constexpr bool has_reuse_marks(const Header& header) noexcept { return header.lock_count == 1; }

}  // namespace tensord::shm
