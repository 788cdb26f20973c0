#include "server/disk/bundle_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "core/names.h"
#include "proto/checksum.h"
#include "proto/convert.h"

namespace tensord::server {
namespace {

constexpr std::size_t kPieceBytes = 1 << 20;  // It stays in the cache between its three passes.
constexpr off_t kWindowBytes = 8 << 20;

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::uint64_t checksum_of(std::initializer_list<std::string_view> parts) {
  proto::Checksum checksum;
  for (const std::string_view part : parts) checksum.add(part);
  return checksum.value();
}

std::uint64_t checksum_of(const FileHead& head, std::string_view name) {
  return checksum_of({as_text(bytes_of(head).first(offsetof(FileHead, checksum))), name});
}

void read_exactly(int fd, std::span<std::byte> into, std::uint64_t offset) {
  if (read_at(fd, into, offset) != into.size()) throw DamagedFile("it is cut short");
}

std::string read_text(int fd, std::uint64_t size, std::uint64_t offset) {
  std::string text(size, '\0');
  read_exactly(fd, std::as_writable_bytes(std::span(text)), offset);
  return text;
}

// Walks over the storages as over one run of bytes.
class StorageCursor {
 public:
  StorageCursor(std::vector<Storage> storages, const shm::Header& header)
      : storages_(std::move(storages)), data_offset_(header.data_offset) {}

  // Cuts the piece where storages end, and gives `move` each part and its place in the segment.
  template <typename Move>
  void advance(std::span<std::byte> piece, const Move& move) {
    while (!piece.empty()) {
      const Storage& storage = storages_.at(index_);
      const std::size_t size = std::min(piece.size(), storage.byte_size - done_);
      move(piece.first(size), data_offset_ + storage.byte_offset + done_);
      piece = piece.subspan(size);
      done_ += size;
      if (done_ < storage.byte_size) continue;
      ++index_;
      done_ = 0;
    }
  }

 private:
  const std::vector<Storage> storages_;
  const std::uint64_t data_offset_;
  std::size_t index_ = 0;
  std::uint64_t done_ = 0;  // Of that storage.
};

// Writes a file from its start. It sends each full window to the disk, and drops the one before
// from the page cache, whose pages would count against the daemon's cgroup like a second copy.
class Appender {
 public:
  explicit Appender(int fd) : fd_(fd) {}

  void add(std::span<const std::byte> bytes) {
    write_at(fd_, bytes, static_cast<std::uint64_t>(end_));
    end_ += std::ssize(bytes);
    for (; end_ - sent_ >= kWindowBytes; sent_ += kWindowBytes) {
      send(sent_, SYNC_FILE_RANGE_WRITE);
      if (sent_ == 0) continue;
      send(sent_ - kWindowBytes, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
      posix_fadvise(fd_, sent_ - kWindowBytes, kWindowBytes, POSIX_FADV_DONTNEED);
    }
  }

  void finish() const {
    if (fsync(fd_) != 0) fail_os("cannot write");
    posix_fadvise(fd_, 0, 0, POSIX_FADV_DONTNEED);
  }

 private:
  // The kernel reports a failed write only once, so fsync() would not tell us again. A sandbox may
  // lack the call, which costs only memory.
  void send(off_t offset, unsigned flags) const {
    if (sync_file_range(fd_, offset, kWindowBytes, flags) != 0 && errno != ENOSYS && errno != EPERM)
      fail_os("cannot write");
  }

  const int fd_;
  off_t end_ = 0;
  off_t sent_ = 0;
};

// Whoever staged a bundle may have held a lock on it when it was sealed.
std::uint64_t count_finished_writes(const Binding& binding, const SegmentFiles& files) {
  const std::optional<SegmentFiles::Versions> versions = files.versions(cells_of(binding));
  if (!versions) fail(ErrorCode::kUnavailable, "its segment is damaged");
  if (!versions->are_whole) fail(ErrorCode::kTorn, "it is torn, or is still being written");
  return versions->sum;
}

std::string manifest_of(const EntryRecord& record, std::uint64_t store_id) {
  v1::Manifest manifest;
  manifest.set_kind(v1::KIND_BUNDLE);
  manifest.mutable_stamp()->set_store_id(store_id);
  manifest.mutable_stamp()->set_revision(record.revision);
  proto::encode(record.contents, *manifest.mutable_contents());
  return manifest.SerializeAsString();
}

Contents parse_manifest(const std::string& bytes, const FileHead& head) {
  try {
    v1::Manifest manifest;
    if (checksum_of({bytes}) != head.manifest_checksum || !manifest.ParseFromString(bytes))
      fail_invalid("its checksum is wrong");
    Contents contents = proto::decode(manifest.contents());
    check_keys(contents);
    check_placement(contents, shm::kMaxLocks, kMaxBytes);
    if (contents.queue || contents.table || storage_bytes(contents) != head.data_bytes)
      fail_invalid("it describes other data");
    return contents;
  } catch (const Error& error) {
    throw DamagedFile(str_cat("its manifest is unreadable: ", error.what()));
  }
}

// Gives the members storages in a new segment. They keep their ties.
Binding stage_like(Contents contents, std::uint64_t bytes, Allocator& allocator) {
  const std::vector<Storage> old = distinct_storages(contents);
  std::vector<std::uint64_t> sizes(old.size());
  std::ranges::transform(old, sizes.begin(), &Storage::byte_size);
  Allocation allocation = allocator.allocate(EntryKind::kBundle, {}, sizes, Filling::any());
  for (Member& member : contents.members) {
    const auto found =
        std::ranges::lower_bound(old, member.storage.lock_index, {}, &Storage::lock_index);
    member.storage = allocation.storages.at(static_cast<std::size_t>(found - old.begin()));
  }
  return {{EntryKind::kBundle, 0, allocation.lease.record().header.id, std::move(contents)},
          bytes,
          std::move(allocation.lease)};
}

}  // namespace

FileHead write_bundle(int fd, const std::string& name, const Binding& binding,
                      std::uint64_t store_id, const SegmentFiles& files, const OnPiece& on_piece) {
  const EntryRecord& record = binding.record;
  const Fd segment = files.open_existing(record.segment);
  const std::uint64_t writes = count_finished_writes(binding, files);
  const std::string manifest = manifest_of(record, store_id);
  FileHead head{.name_bytes = static_cast<std::uint32_t>(name.size()),
                .manifest_bytes = manifest.size(),
                .data_bytes = binding.bytes,
                .member_count = record.contents.members.size(),
                .store_id = store_id,
                .version = record.revision,
                .keep = record.retention.keep,
                .evictable = record.retention.evictable ? 1U : 0U,
                .manifest_checksum = checksum_of({manifest})};
  head.checksum = checksum_of(head, name);
  // A disk without the room then fails at once, and is not filled at every attempt.
  if (fallocate(fd, 0, 0, static_cast<off_t>(head.file_bytes())) != 0 &&
      (errno == ENOSPC || errno == EDQUOT))
    fail_os("cannot write ", format_bytes(head.file_bytes()));

  Appender out(fd);
  out.add(bytes_of(head));
  out.add(std::as_bytes(std::span(name)));
  out.add(std::as_bytes(std::span(manifest)));
  proto::Checksum checksum;
  checksum.add(manifest);
  StorageCursor cursor(distinct_storages(record.contents), binding.lease.record().header);
  std::vector<std::byte> buffer(std::min(kPieceBytes, head.data_bytes));
  for (std::uint64_t left = head.data_bytes; left > 0;) {
    const std::span piece = std::span(buffer).first(std::min(left, buffer.size()));
    cursor.advance(piece, [&](std::span<std::byte> part, std::uint64_t offset) {
      if (read_at(segment.get(), part, offset) != part.size())
        fail(ErrorCode::kUnavailable, "its segment is damaged: it was truncated");
    });
    checksum.add(as_text(piece));
    out.add(piece);
    left -= piece.size();
    on_piece();
  }
  if (count_finished_writes(binding, files) != writes)
    fail(ErrorCode::kTorn, "it was changed while it was being written");
  out.add(bytes_of(checksum.value()));
  out.finish();
  return head;
}

StoredBundle read_head(int fd) {
  FileHead head;
  const std::size_t count = read_at(fd, writable_bytes_of(head), 0);
  if (head.magic != kFileMagic) throw DamagedFile("it is not a bundle's file");
  if (head.format > kFileFormat) {
    fail(ErrorCode::kUnsupported, "it has format ", head.format, " but this release reads up to ",
         kFileFormat, "; upgrade tensord");
  }
  if (count != sizeof head) throw DamagedFile("it is cut short");
  std::string name = read_text(fd, std::min<std::size_t>(head.name_bytes, kMaxNameBytes), count);
  if (head.checksum != checksum_of(head, name))
    throw DamagedFile("the checksum of its head is wrong");
  if (head.name_bytes != name.size() || head.manifest_bytes > INT_MAX ||
      head.data_bytes > kMaxBytes || head.version == 0 || head.version > INT64_MAX / 2 ||
      head.keep == 0 || head.keep > kMostKeptVersions)
    throw DamagedFile("its head is impossible");
  if (const off_t size = stat_file(fd).st_size; std::cmp_not_equal(size, head.file_bytes()))
    throw DamagedFile(str_cat("it has ", size, " bytes but must have ", head.file_bytes()));
  return {std::move(name), head};
}

Binding read_bundle(int fd, const FileHead& head, Allocator& allocator, const SegmentFiles& files,
                    const OnPiece& on_piece) {
  posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
  std::uint64_t position = sizeof head + head.name_bytes;
  const std::string manifest = read_text(fd, head.manifest_bytes, position);
  position += manifest.size();
  Binding binding = stage_like(parse_manifest(manifest, head), head.data_bytes, allocator);
  binding.record.retention = head.retention();

  const Fd segment = files.open_existing(binding.record.segment);
  proto::Checksum checksum;
  checksum.add(manifest);
  StorageCursor cursor(distinct_storages(binding.record.contents), binding.lease.record().header);
  std::vector<std::byte> buffer(std::min(kPieceBytes, head.data_bytes));
  for (std::uint64_t left = head.data_bytes; left > 0;) {
    const std::span piece = std::span(buffer).first(std::min(left, buffer.size()));
    read_exactly(fd, piece, position);
    checksum.add(as_text(piece));
    cursor.advance(piece, [&](std::span<std::byte> part, std::uint64_t offset) {
      write_at(segment.get(), part, offset);
    });
    position += piece.size();
    left -= piece.size();
    // From the start, since a large page of the cache goes only if the range has all of it.
    posix_fadvise(fd, 0, static_cast<off_t>(position), POSIX_FADV_DONTNEED);
    on_piece();
  }
  std::uint64_t expected = 0;
  read_exactly(fd, writable_bytes_of(expected), position);
  if (expected != checksum.value()) throw DamagedFile("the checksum of its data is wrong");
  return binding;
}

}  // namespace tensord::server
