// The file that holds one version of a bundle:
//
//   FileHead | name | manifest | data | checksum
//
// The last three are those of an Export: a tensord.v1.Manifest, each storage once in the order of
// the locks and without padding, and the XXH3 of both. So a file has no lock or session in it, and
// does not depend on the page size. Numbers are little-endian. A test pins the format.
#pragma once

#include <array>
#include <functional>

#include "server/names/binding.h"

namespace tensord::server {

inline constexpr std::array<char, 8> kFileMagic = {'t', 'e', 'n', 's', 'o', 'r', 'd', 'B'};
inline constexpr std::uint32_t kFileFormat = 1;

// It has all that a listing needs, so a starting daemon reads no further.
struct FileHead {
  std::array<char, 8> magic = kFileMagic;
  std::uint32_t format = kFileFormat;
  std::uint32_t name_bytes = 0;
  std::uint64_t manifest_bytes = 0;
  std::uint64_t data_bytes = 0;
  std::uint64_t member_count = 0;
  std::uint64_t store_id = 0;  // Of the store that wrote it.
  std::uint64_t version = 0;
  std::uint32_t keep = 1;
  std::uint32_t evictable = 0;
  std::uint64_t manifest_checksum = 0;  // So that nothing is allocated on a damaged one's word.
  std::uint64_t checksum = 0;           // Of the fields above, and then the name.

  std::uint64_t file_bytes() const noexcept {
    return sizeof(FileHead) + name_bytes + manifest_bytes + data_bytes + sizeof checksum;
  }
  Retention retention() const noexcept { return {keep, true, evictable != 0}; }
};

struct StoredBundle {
  std::string name;
  FileHead head;
};

// The bytes are at fault, as opposed to the reading of them.
struct DamagedFile : Error {
  explicit DamagedFile(const std::string& how) : Error(ErrorCode::kUnavailable, how) {}
};

// Called after each piece of a transfer. It throws to end that.
using OnPiece = std::function<void()>;

// Fills an empty file, and syncs it. Whatever the size, that takes a few MiB of our memory and of
// the page cache. Throws Torn unless the bundle was whole and unchanged from start to end.
FileHead write_bundle(int fd, const std::string& name, const Binding& binding,
                      std::uint64_t store_id, const SegmentFiles& files, const OnPiece& on_piece);

// Also checks the file's size. Throws DamagedFile, or Unsupported for a newer format.
StoredBundle read_head(int fd);

// Into new memory, without a name or a revision so far. Throws DamagedFile.
Binding read_bundle(int fd, const FileHead& head, Allocator& allocator, const SegmentFiles& files,
                    const OnPiece& on_piece);

}  // namespace tensord::server
