#include "server/memory/reuse_marks.h"

#include "server/memory/segment_files.h"

namespace tensord::server {
namespace {

using shm::ReuseMarks;

// Beyond it a call costs little beside the filling, and the warm pool serves every process.
constexpr std::uint64_t kLargestReused = 32 << 20;

void write_allowed(int fd, std::uint32_t mark) {
  write_at(fd, bytes_of(mark), shm::kReuseOffset + offsetof(ReuseMarks, allowed));
}

}  // namespace

bool may_be_reused(const SegmentRecord& segment) {
  return segment.kind == SegmentKind::kTensor && !segment.gpu &&
         shm::has_reuse_marks(segment.header) && segment.data_bytes() <= kLargestReused;
}

void allow_reuse(int fd) { write_allowed(fd, ReuseMarks::kMarked); }

bool is_idle(int fd, const shm::Header& header) {
  ReuseMarks marks;
  if (shm::has_reuse_marks(header)) read_at(fd, writable_bytes_of(marks), shm::kReuseOffset);
  return marks.idle == ReuseMarks::kMarked;
}

bool free_if_idle(int fd, const shm::Header& header) {
  return is_idle(fd, header) && end_reuse(fd, header);
}

bool end_reuse(int fd, const shm::Header& header) {
  write_allowed(fd, 0);
  std::atomic<int> fence;  // ThreadSanitizer has no atomic_thread_fence.
  fence.exchange(1);
  if (!is_idle(fd, header)) return false;
  punch_pages(fd, header.data_offset, header.data_bytes);
  return true;
}

}  // namespace tensord::server
