#include "server/memory/slab_holds.h"

#include "core/fail.h"
#include "os/file_lock.h"

namespace tensord::server {

SlabHolds read_holds(int fd, const shm::Header& header) {
  std::atomic<int> fence;  // ThreadSanitizer has no atomic_thread_fence.
  fence.exchange(1);
  const auto read = [&](auto& into, std::uint64_t offset) {
    if (read_at(fd, writable_bytes_of(into), shm::file_bytes(header) + offset) != sizeof into)
      fail(ErrorCode::kUnavailable, "it was truncated");
  };
  SlabHolds holds;
  read(holds.marks, 0);
  for (const std::uint32_t number : shm::locked_numbers(fd, shm::kRowBytes)) {
    shm::HoldRow row;
    read(row, shm::row_offset(number));
    holds.any |= holds.by_pid.emplace_back(row.pid, bits_from(row.held)).second;
  }
  // After the rows: a holder may make a copy-on-write mapping, and then clear its bit.
  holds.is_held_whole = is_byte_locked(fd, shm::kHoldsAllByte);
  std::uint64_t moves = 0;
  read(moves, offsetof(shm::HoldMarks, moves));
  if (moves != holds.marks.moves) holds.any.set();
  return holds;
}

bool void_idle_mappings(int fd, const shm::Header& header) {
  const auto is_idle = [&] {
    const SlabHolds holds = read_holds(fd, header);
    return !holds.is_held_whole && holds.any.none();
  };
  // The first look shows that every mapper has read the old epoch.
  if (header.is_sparse == 0 || !is_idle()) return false;
  write_at(fd, bytes_of(header.epoch + 1), offsetof(shm::Header, epoch));
  return is_idle();
}

}  // namespace tensord::server
