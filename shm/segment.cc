#include "shm/segment.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/fail.h"
#include "core/layout.h"
#include "os/file_lock.h"
#include "shm/holds.h"
#include "shm/undo/log_format.h"

namespace tensord::shm {

std::vector<std::uint32_t> locked_numbers(int fd, std::uint64_t first) {
  std::vector<std::uint32_t> numbers;
  for (const std::uint64_t byte : locked_bytes(fd, first, numbered_byte(first, 1U << 30)))
    numbers.push_back(static_cast<std::uint32_t>((byte - first) / 2));
  std::ranges::sort(numbers);
  return numbers;
}

Header make_header(SegmentId id, std::uint32_t lock_count, std::uint64_t data_bytes,
                   std::uint64_t undo_bytes) {
  Header header;
  header.id = id;
  header.lock_count = lock_count;
  header.data_offset = round_up(kLocksOffset + lock_count * sizeof(LockCell), page_bytes());
  header.data_bytes = round_up(std::max<std::uint64_t>(data_bytes, 1), page_bytes());
  header.undo_bytes = round_up(std::min(undo_bytes, header.data_bytes), kBlockBytes);
  if (undo_bytes != 0) header.format_version = kAtomicFormat;
  return header;
}

std::uint64_t log_bytes(const Header& header) noexcept {
  return header.undo_bytes != 0 ? round_up(LogLayout(header).bytes(), page_bytes()) : 0;
}

Header read_header(int fd, SegmentId id) {
  const auto damaged = [id](const std::string& how) {
    fail(ErrorCode::kUnavailable, "segment ", format_hex(id), " is damaged: ", how);
  };
  Header header;
  if (read_at(fd, writable_bytes_of(header), 0) != sizeof header || header.magic != kMagic) {
    damaged("its header is gone");
  }
  if (header.format_version > kNewestFormat) {
    fail(ErrorCode::kUnsupported, "segment ", format_hex(id), " has format ", header.format_version,
         " but this release reads up to ", kNewestFormat, "; upgrade tensord");
  }
  const Header expected = make_header(id, header.lock_count, header.data_bytes, header.undo_bytes);
  if ((header.format_version != expected.format_version && header.format_version < kSealedFormat) ||
      header.id != id || header.lock_count > kMaxLocks || header.data_bytes > kMaxBytes ||
      header.data_offset != expected.data_offset || header.data_bytes != expected.data_bytes ||
      header.undo_bytes != expected.undo_bytes ||
      (header.is_sparse != 0 && header.lock_count != kSparseLocks)) {
    damaged("its header was overwritten");
  }
  const auto size = static_cast<std::uint64_t>(stat_file(fd).st_size);
  if (size < file_length(header)) {
    damaged(str_cat("it was truncated from ", file_length(header), " to ", size, " bytes"));
  }
  return header;
}

Segment::Segment(int fd, const SegmentKey& key, MapMode access, std::shared_ptr<Liveness> liveness,
                 std::shared_ptr<const ExternalData> external)
    : header_(read_header(fd, key.id)),
      key_(key),
      access_(access),
      liveness_(std::move(liveness)),
      mapped_control_(
          fd, 0,
          access == MapMode::kReadWrite || is_atomic() ? file_bytes(header_) : header_.data_offset,
          MapMode::kReadWrite),
      external_(std::move(external)),
      control_(mapped_control_.data(), header_.data_offset) {
  if (external_) {
    data_ = external_->bytes;
  } else if (access ==
             MapMode::kReadWrite) {  // One mapping is quicker, and its first page is huge.
    data_ = {control_.data() + control_.size(), header_.data_bytes};
  } else {
    mapped_data_ = Mapping(fd, header_.data_offset, header_.data_bytes, access);
    data_ = {mapped_data_.data(), mapped_data_.size()};
  }
  if (is_atomic())
    log_ = {control_.data() + control_.size() + header_.data_bytes, log_bytes(header_)};
  if (header_.is_sparse != 0) key_.ticket = slab_ticket(key_.ticket);
}

Segment::Segment(Home home, std::span<std::byte> data, std::shared_ptr<void> owner,
                 std::shared_ptr<Liveness> liveness, MapMode access)
    : access_(access), liveness_(std::move(liveness)), home_(home), data_(data) {
  struct Memory {
    alignas(LockCell) std::array<std::byte, kLocksOffset + sizeof(LockCell)> control{};
    std::shared_ptr<void> data;
  };
  const auto memory = std::make_shared<Memory>();
  memory->data = std::move(owner);
  control_ = memory->control;
  private_memory_ = memory;
  static constinit std::atomic<SegmentId> last_id{0};  // A store's ids are random, so never so low.
  header_.id = ++last_id;
  header_.lock_count = 1;
}

std::uint32_t Segment::next_cell(std::uint32_t index) const noexcept {
  const std::uint64_t page = page_bytes();
  const auto cells_a_page = static_cast<std::uint32_t>(page / sizeof(LockCell));
  for (++index; header_.is_sparse != 0 && index < lock_count(); index += cells_a_page) {
    unsigned char is_there = 1;
    if (reinterpret_cast<std::uintptr_t>(&cell(index)) % page == 0)
      mincore(&cell(index), 1, &is_there);
    if ((is_there & 1) != 0) break;
  }
  return index;
}

std::uint32_t Segment::retired() const noexcept {
  return std::atomic_ref(shared_header().retired).load(std::memory_order_acquire);
}

// In this order, since a rollback writes them in the other.
bool Segment::is_bound_as(std::uint64_t version) const noexcept {
  if (retired() != 0) return false;
  const std::uint32_t reinstated_as = std::atomic_ref(shared_header().reinstated_as).load();
  return reinstated_as == 0 || reinstated_as == short_version(version);
}

void Segment::make_writes_private(int fd) const {
  map_copy_on_write_at(data_, fd, header_.data_offset);
}

bool Segment::is_void() const noexcept {
  return header_.is_sparse != 0 && std::atomic_ref(shared_header().epoch).load() != header_.epoch;
}

}  // namespace tensord::shm
