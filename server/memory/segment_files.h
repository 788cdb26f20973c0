// The POSIX shared-memory objects behind segments.
//
// They are changed only through system calls here, never through a mapping. So a client that
// truncates a segment can fail a call, but cannot give the daemon a SIGBUS.
//
// A file that something else removes is still reached, through the instance's KeptFiles.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "os/file.h"
#include "server/catalog/records.h"
#include "server/host/instance.h"

namespace tensord::server {

// Consecutive lock cells of a segment.
struct Cells {
  shm::SegmentId segment = 0;
  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

constexpr std::uint64_t cell_offset(std::uint32_t lock_index) {
  return shm::kLocksOffset + lock_index * sizeof(shm::LockCell);
}

// Asks for the huge pages that end within that part of the file, even where the tmpfs has them
// switched off. Any step may fail, which leaves ordinary pages for the caller to allocate. It
// changes no byte.
void try_huge_pages(int fd, std::uint64_t begin, std::uint64_t end);

// Only this says whether the memory exists.
void allocate_pages(int fd, std::uint64_t offset, std::uint64_t size);

// Frees whole pages, which then read as zeros.
void punch_pages(int fd, std::uint64_t offset, std::uint64_t size);

// The memory that the file takes.
std::uint64_t allocated_bytes(int fd);

// Frees all of a sparse slab but what its idle mappers still look at.
void empty_slab(int fd, const shm::Header& header);

// Thread-safe.
class SegmentFiles {
 public:
  // The file that a run of calls used last, which saves opening it again. Keep it only briefly.
  struct LastFile {
    shm::SegmentId id = 0;
    Fd fd;
  };

  SegmentFiles(const Instance& instance, std::uint64_t store_id);

  // On return every page exists, unless it is sparse or a table's, and is zeros apart from the
  // header. Both of these leave the file to the caller to remove if they throw.
  void create(const shm::Header& header) const;
  // Renames a segment that nobody maps, and gives it the new size. Its data is left as it was.
  void recycle(shm::SegmentId old_id, const shm::Header& header) const;

  // For a file that an earlier daemon made. It may be missing.
  void adopt(shm::SegmentId id) const noexcept;

  // Those that were removed, and that only this daemon can still open.
  std::vector<shm::SegmentId> removed() const { return kept_.removed(); }

  // Replaces one of those by a copy, unless it is in use. `check_room` gets the copy's size, and
  // may throw. The copy of a sparse slab lacks the pages that were never touched.
  bool put_back(shm::SegmentId id, const std::function<void(std::uint64_t)>& check_room) const;

  // Repeats `pattern`, whose size is a power of two, over a range of the data area.
  void fill(const shm::Header& header, std::uint64_t offset, std::uint64_t size,
            std::span<const std::byte> pattern) const;

  // Tells clients that a name is gone: in a slab by the tensor's cell, and otherwise by the header.
  // Best effort, since a damaged segment has nobody to tell.
  void retire(const SegmentRecord& segment, std::uint32_t lock_index, shm::Retirement how,
              LastFile& last) const noexcept;
  bool is_retired(shm::SegmentId id) const noexcept;

  // For a bundle: tells clients that nobody may write to it.
  void seal(shm::SegmentId id) const;

  // Undoes retire() for a sealed bundle, which has that version now. Best effort likewise.
  void reinstate(shm::SegmentId id, std::uint64_t version) const noexcept;

  struct Versions {
    std::uint64_t highest = 0;
    std::uint64_t sum = 0;
    bool were_reported = false;  // See LockCell::reported.
    bool are_whole = true;       // None is torn, or is being written.
  };

  // Nothing if the cells are gone, or hold what no counting could reach.
  std::optional<Versions> versions(const Cells& cells, LastFile& last) const noexcept;
  std::optional<Versions> versions(const Cells& cells) const noexcept;

  // For storages that nobody is writing.
  void raise_versions(const Cells& cells, std::uint64_t least) const;

  // A fresh description that marks the segment in use for as long as it, or a mapping of it, lasts.
  Fd open_for_client(shm::SegmentId id, std::uint32_t pid) const;

  // One that does not. Throws Unavailable if the file is gone.
  Fd open_existing(shm::SegmentId id) const;

  // The same but mostly with no system call, only to read the file or to allocate its pages.
  std::shared_ptr<const Fd> borrow(shm::SegmentId id) const;

  // For shm_open(), without the leading slash.
  std::string name_of(shm::SegmentId id) const;

  std::string path_of(shm::SegmentId id) const;

  [[noreturn]] void fail_removed(shm::SegmentId id) const;

  // In doubt, yes.
  bool is_in_place(shm::SegmentId id) const noexcept;
  bool exists(shm::SegmentId id) const noexcept { return kept_.has(id) || is_in_place(id); }
  bool is_in_use(shm::SegmentId id) const noexcept;

  // Nothing if the file cannot be opened.
  std::optional<std::uint64_t> resident_bytes(shm::SegmentId id) const noexcept;

  // Why the file cannot be served, if it is missing, damaged or of a newer format.
  std::optional<std::string> damage(shm::SegmentId id) const;

  void remove(shm::SegmentId id) const noexcept;

  // Nothing unless the file is one of this store's.
  std::optional<shm::SegmentId> id_of(const std::string& path) const;

  // The files of this store that are in place.
  std::vector<shm::SegmentId> list() const;

 private:
  Fd try_open(shm::SegmentId id) const;  // Empty if the file is gone.
  int descriptor_of(shm::SegmentId id, LastFile& last) const;

  KeptFiles& kept_;
  std::string prefix_;
  std::optional<gid_t> group_;
};

}  // namespace tensord::server
