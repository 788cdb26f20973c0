#include "server/memory/segment_files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <boost/interprocess/shared_memory_object.hpp>
#include <charconv>
#include <filesystem>

#include "core/fail.h"
#include "ops/loop/thread_pool.h"
#include "os/crash_point.h"
#include "os/file_lock.h"
#include "server/memory/slab.h"
#include "server/memory/slab_holds.h"
#include "server/memory/table_regions.h"

namespace tensord::server {
namespace {

namespace ipc = boost::interprocess;

constexpr int kMadviseCollapse = 25;  // Linux 6.1. Older C libraries have no name for it.

void resize(int fd, std::uint64_t size) {
  if (ftruncate(fd, static_cast<off_t>(size)) != 0)
    fail_os("cannot allocate ", format_bytes(size), " in ", kShmFolder);
}

// Of an empty file.
void allocate_file(int fd, const shm::Header& header) {
  resize(fd, shm::file_length(header));
  if (header.is_sparse != 0) {
    allocate_pages(fd, 0, sparse_head_bytes());
    allocate_pages(fd, shm::file_bytes(header), page_bytes());
  } else if (header.format_version == shm::kTableFormat) {
    allocate_pages(fd, 0, header.data_offset);
  } else {
    try_huge_pages(fd, 0, shm::file_bytes(header));
    allocate_pages(fd, 0, shm::file_bytes(header));
  }
}

void copy_written_pages(int from, int to) {
  for (off_t next = 0; (next = lseek(from, next, SEEK_DATA)) >= 0;) {
    const off_t end = lseek(from, next, SEEK_HOLE);
    if (end < 0 || lseek(to, next, SEEK_SET) < 0) fail_os("cannot copy it");
    while (next < end) {
      const ssize_t count = sendfile(to, from, &next, static_cast<std::size_t>(end - next));
      if (count == 0) fail(ErrorCode::kUnavailable, "it was truncated");
      if (count < 0 && errno != EINTR) fail_os("cannot copy it");
    }
  }
  if (errno != ENXIO) fail_os("cannot copy it");
}

void write_pattern(int fd, std::uint64_t offset, std::uint64_t size,
                   std::span<const std::byte> pattern) {
  constexpr std::uint64_t kChunkBytes = 64 << 10;
  std::vector<std::byte> chunk(std::min(size, kChunkBytes));
  for (std::size_t i = 0; i < chunk.size(); ++i) chunk[i] = pattern[i & (pattern.size() - 1)];
  for (std::uint64_t done = 0; done < size; done += chunk.size()) {
    write_at(fd, std::span(chunk).first(std::min(chunk.size(), size - done)), offset + done);
  }
}

std::vector<shm::LockCell> read_cells(int fd, const Cells& cells) {
  std::vector<shm::LockCell> copies(cells.count);
  const std::span bytes = std::as_writable_bytes(std::span(copies));
  if (read_at(fd, bytes, cell_offset(cells.first)) != bytes.size())
    fail(ErrorCode::kUnavailable, "segment ", format_hex(cells.segment),
         " is damaged: it was truncated");
  return copies;
}

}  // namespace

void try_huge_pages(int fd, std::uint64_t begin, std::uint64_t end) {
  const auto first = static_cast<std::int64_t>(begin / kHugePageBytes);
  const auto pages = static_cast<std::int64_t>(end / kHugePageBytes) - first;
  if (pages <= 0) return;
  const std::uint64_t start = first * kHugePageBytes;
  const Mapping mapping(fd, start, pages * kHugePageBytes, MapMode::kReadWrite);
  ops::parallel_for(pages, ops::num_threads(), [&](ops::Tasks& tasks) {
    while (const std::optional<std::int64_t> page = tasks.next()) {
      // The kernel collapses only a range that has a page already.
      const std::uint64_t offset = *page * kHugePageBytes;
      if (fallocate(fd, 0, static_cast<off_t>(start + offset), 1) != 0) return;
      // Linux 6.1 makes the huge page and then reports EINVAL, since the range has no page table
      // to replace. So only a lack of memory, in the machine or the cgroup, is a reason to stop.
      if (madvise(mapping.data() + offset, kHugePageBytes, kMadviseCollapse) != 0 &&
          (errno == ENOMEM || errno == EBUSY))
        return;
    }
  });
}

void allocate_pages(int fd, std::uint64_t offset, std::uint64_t size) {
  while (fallocate(fd, 0, static_cast<off_t>(offset), static_cast<off_t>(size)) != 0) {
    if (errno != EINTR) fail_os("cannot allocate ", format_bytes(size), " in ", kShmFolder);
  }
}

void punch_pages(int fd, std::uint64_t offset, std::uint64_t size) {
  if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                static_cast<off_t>(size)) != 0)
    fail_os("cannot free ", format_bytes(size), " in ", kShmFolder);
}

std::uint64_t allocated_bytes(int fd) {
  return static_cast<std::uint64_t>(stat_file(fd).st_blocks) * 512;
}

void empty_slab(int fd, const shm::Header& header) {
  punch_pages(fd, sparse_head_bytes(), shm::file_bytes(header) - sparse_head_bytes());
}

SegmentFiles::SegmentFiles(const Instance& instance, std::uint64_t store_id)
    : kept_(instance.kept_files()),
      prefix_(str_cat(instance.name(), "-", format_hex(store_id), "-")),
      group_(instance.group()) {}

std::string SegmentFiles::name_of(shm::SegmentId id) const { return prefix_ + format_hex(id); }

std::string SegmentFiles::path_of(shm::SegmentId id) const {
  return str_cat(kShmFolder, "/", name_of(id));
}

Fd SegmentFiles::try_open(shm::SegmentId id) const {
  const std::string path = path_of(id);
  Fd fd(open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  const int error = fd ? 0 : errno;
  // Anyone can create a file in the folder under the name of one that was removed.
  if (fd && stat_file(fd.get()).st_uid == geteuid()) return fd;
  fd = kept_.reopen(id);
  if (!fd && error != 0 && error != ENOENT) throw os_error(error, "cannot open " + path);
  return fd;
}

std::shared_ptr<const Fd> SegmentFiles::borrow(shm::SegmentId id) const {
  if (std::shared_ptr<const Fd> kept = kept_.borrow(id)) return kept;
  return std::make_shared<const Fd>(open_existing(id));
}

Fd SegmentFiles::open_existing(shm::SegmentId id) const {
  Fd fd = try_open(id);
  if (!fd) fail_removed(id);
  return fd;
}

int SegmentFiles::descriptor_of(shm::SegmentId id, LastFile& last) const {
  if (last.id != id) last = {id, open_existing(id)};
  return last.fd.get();
}

void SegmentFiles::fail_removed(shm::SegmentId id) const {
  fail(ErrorCode::kUnavailable, "segment ", format_hex(id), " is damaged: ", path_of(id),
       " was removed");
}

bool SegmentFiles::is_in_place(shm::SegmentId id) const noexcept {
  struct stat status {};
  return lstat(path_of(id).c_str(), &status) == 0 ? status.st_uid == geteuid() : errno != ENOENT;
}

void SegmentFiles::create(const shm::Header& header) const {
  try {
    const ipc::shared_memory_object object(ipc::create_only, name_of(header.id).c_str(),
                                           ipc::read_write, ipc::permissions(0600));
    const int fd = object.get_mapping_handle().handle;
    crash_point("a file is created");
    if (group_) admit(path_of(header.id), group_);
    allocate_file(fd, header);
    write_at(fd, bytes_of(header), 0);
    kept_.keep(header.id, fd);
  } catch (const ipc::interprocess_exception& error) {
    throw os_error(error.get_native_error(), "cannot create " + path_of(header.id));
  }
}

void SegmentFiles::recycle(shm::SegmentId old_id, const shm::Header& header) const {
  const Fd fd = open_existing(old_id);
  kept_.forget(old_id);
  if (rename(path_of(old_id).c_str(), path_of(header.id).c_str()) != 0)
    fail_os("cannot rename ", path_of(old_id));
  crash_point("a warm file is renamed");
  const auto old_size = static_cast<std::uint64_t>(stat_file(fd.get()).st_size);
  resize(fd.get(), shm::file_bytes(header));
  try_huge_pages(fd.get(), old_size, shm::file_bytes(header));
  allocate_pages(fd.get(), 0, shm::file_bytes(header));
  write_pattern(fd.get(), 0, header.data_offset, bytes_of(std::byte{0}));
  write_at(fd.get(), bytes_of(header), 0);
  kept_.keep(header.id, fd.get());
}

void SegmentFiles::adopt(shm::SegmentId id) const noexcept {
  try {
    kept_.keep(id, open_existing(id).get());
  } catch (const std::exception&) {  // Its names are reported as damaged.
  }
}

bool SegmentFiles::put_back(shm::SegmentId id,
                            const std::function<void(std::uint64_t)>& check_room) const {
  Fd abandoned;  // Its idle mappers would keep its pages.
  const auto shut_out = [&](int fd) {
    const shm::Header header = shm::read_header(fd, id);
    // What is exposed may be mapped by name, which no bit shows.
    if (header.is_sparse == 0 || bits_from(read_holds(fd, header).marks.exposed).any() ||
        !void_idle_mappings(fd, header))
      return false;
    abandoned = Fd(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    return true;
  };
  const bool is_back = kept_.put_back(id, path_of(id), shut_out, [&](int from, int to) {
    const shm::Header header = shm::read_header(from, id);
    check_room(allocated_bytes(from));
    allocate_file(to, header);
    copy_written_pages(from, to);
    if (header.format_version == shm::kTableFormat) {
      const TableRegions regions(to, header);
      regions.allocate(regions.present(), true);
    }
    admit(path_to(to), group_);
    crash_point("a removed segment is copied");
  });
  if (is_back && abandoned) empty_slab(abandoned.get(), shm::read_header(abandoned.get(), id));
  return is_back;
}

void SegmentFiles::fill(const shm::Header& header, std::uint64_t offset, std::uint64_t size,
                        std::span<const std::byte> pattern) const {
  write_pattern(open_existing(header.id).get(), header.data_offset + offset, size, pattern);
}

void SegmentFiles::retire(const SegmentRecord& segment, std::uint32_t lock_index,
                          shm::Retirement how, LastFile& last) const noexcept {
  try {
    write_at(descriptor_of(segment.header.id, last), bytes_of(how),
             segment.is_slab() ? cell_offset(lock_index) + offsetof(shm::LockCell, retired)
                               : offsetof(shm::Header, retired));
  } catch (const std::exception&) {  // Clients are told when they open it.
  }
}

bool SegmentFiles::is_retired(shm::SegmentId id) const noexcept {
  try {
    return shm::read_header(open_existing(id).get(), id).retired != 0;
  } catch (const std::exception&) {
    return false;
  }
}

void SegmentFiles::seal(shm::SegmentId id) const {
  write_at(open_existing(id).get(), bytes_of(shm::kSealedFormat),
           offsetof(shm::Header, format_version));
}

void SegmentFiles::reinstate(shm::SegmentId id, std::uint64_t version) const noexcept {
  try {
    const Fd fd = open_existing(id);
    write_at(fd.get(), bytes_of(shm::short_version(version)), offsetof(shm::Header, reinstated_as));
    write_at(fd.get(), bytes_of(std::uint32_t{0}), offsetof(shm::Header, retired));
  } catch (const std::exception&) {  // Its handles then look stale.
  }
}

std::optional<SegmentFiles::Versions> SegmentFiles::versions(const Cells& cells) const noexcept {
  LastFile none;
  return versions(cells, none);
}

std::optional<SegmentFiles::Versions> SegmentFiles::versions(const Cells& cells,
                                                             LastFile& last) const noexcept {
  constexpr std::uint64_t kUnreachable = std::uint64_t{1} << 62;
  try {
    Versions versions;
    for (const shm::LockCell& cell : read_cells(descriptor_of(cells.segment, last), cells)) {
      versions.highest = std::max(versions.highest, cell.version.load());
      versions.sum += cell.version.load();
      versions.were_reported = versions.were_reported || cell.reported != 0;
      versions.are_whole = versions.are_whole && cell.word().after_death() == 0;
    }
    return versions.highest < kUnreachable ? std::optional(versions) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void SegmentFiles::raise_versions(const Cells& cells, std::uint64_t least) const {
  const Fd fd = open_existing(cells.segment);
  // One word at a time, since the publisher may hold locks in the words between.
  std::uint64_t offset = cell_offset(cells.first) + offsetof(shm::LockCell, version);
  for (const shm::LockCell& cell : read_cells(fd.get(), cells)) {
    if (cell.version < least) write_at(fd.get(), bytes_of(least), offset);
    offset += sizeof cell;
  }
}

Fd SegmentFiles::open_for_client(shm::SegmentId id, std::uint32_t pid) const {
  Fd fd = open_existing(id);
  for (const std::uint64_t byte :
       {shm::kInUseByte, shm::kHoldsAllByte, shm::numbered_byte(shm::kPeerPidBytes, pid)}) {
    if (try_lock_byte(fd.get(), byte, Sharing::kShared)) continue;
    fail(ErrorCode::kUnavailable, "another process has locked the file of segment ",
         format_hex(id));
  }
  return fd;
}

bool SegmentFiles::is_in_use(shm::SegmentId id) const noexcept {
  try {
    const Fd fd = try_open(id);
    return fd && is_byte_locked(fd.get(), shm::kInUseByte);
  } catch (const std::exception&) {
    return true;
  }
}

std::optional<std::uint64_t> SegmentFiles::resident_bytes(shm::SegmentId id) const noexcept {
  try {
    return allocated_bytes(open_existing(id).get());
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::optional<std::string> SegmentFiles::damage(shm::SegmentId id) const {
  try {
    shm::read_header(open_existing(id).get(), id);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

void SegmentFiles::remove(shm::SegmentId id) const noexcept {
  kept_.forget(id);  // First, or it could be put back.
  ipc::shared_memory_object::remove(name_of(id).c_str());
}

std::optional<shm::SegmentId> SegmentFiles::id_of(const std::string& path) const {
  shm::SegmentId id = 0;
  std::from_chars(path.data() + path.rfind('-') + 1, path.data() + path.size(), id, 16);
  return path == path_of(id) ? std::optional(id) : std::nullopt;
}

std::vector<shm::SegmentId> SegmentFiles::list() const {
  std::vector<shm::SegmentId> ids;
  for (const auto& file : std::filesystem::directory_iterator(kShmFolder)) {
    if (const std::optional<shm::SegmentId> id = id_of(file.path())) ids.push_back(*id);
  }
  return ids;
}

}  // namespace tensord::server
