// The records are those of section 4.3 of PKWARE's APPNOTE.TXT.
#include "formats/numpy/zip_writer.h"

#include <zlib.h>

#include <algorithm>

#include "core/fail.h"

namespace tensord::formats {
namespace {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

// What stands for a size or an offset that is given with 64 bits elsewhere.
constexpr uint32_t kSeeZip64 = UINT32_MAX;
constexpr uint16_t kZip64Version = 45;

// Each number in as many bytes as its type has.
template <typename... Numbers>
std::string packed(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof numbers) + ...);
}

std::span<const std::byte> bytes_of_text(std::string_view text) {
  return std::as_bytes(std::span(text));
}

uint32_t extend_crc(uint32_t crc, std::span<const std::byte> bytes) {
  if (bytes.empty()) return crc;  // zlib would take a null pointer for a request to start again.
  return static_cast<uint32_t>(
      crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

struct ZipEntry {
  std::string_view name;
  uint64_t offset;
  uint64_t size;
  uint32_t crc = 0;

  bool is_large() const { return std::max(offset, size) >= kSeeZip64; }

  // What both of its records have. Its date is the earliest that there is.
  std::string fields(std::string_view extra) const {
    constexpr uint16_t kUtf8Name = 1 << 11;
    constexpr uint16_t kStored = 0;
    constexpr uint32_t kYear1980 = 0x21 << 16;
    const uint32_t short_size = is_large() ? kSeeZip64 : static_cast<uint32_t>(size);
    return packed(is_large() ? kZip64Version : uint16_t{20}, kUtf8Name, kStored, kYear1980, crc,
                  short_size, short_size, static_cast<uint16_t>(name.size()),
                  static_cast<uint16_t>(extra.size()));
  }

  std::string local_record() const {
    const std::string extra = is_large() ? packed(uint16_t{1}, uint16_t{16}, size, size) : "";
    return str_cat("PK\3\4", fields(extra), name, extra);
  }

  std::string directory_record() const {
    constexpr uint16_t kMadeOnUnix = 3 << 8 | kZip64Version;
    constexpr uint32_t kMode = uint32_t{S_IFREG | 0644} << 16;
    const std::string extra =
        is_large() ? packed(uint16_t{1}, uint16_t{24}, size, size, offset) : "";
    return str_cat("PK\1\2", packed(kMadeOnUnix), fields(extra), std::string(6, '\0'),
                   packed(kMode, is_large() ? kSeeZip64 : static_cast<uint32_t>(offset)), name,
                   extra);
  }
};

}  // namespace

std::string ZipWriter::write_entry(std::string_view name, std::string_view head,
                                   const ops::View* view) {
  ZipEntry entry{name, end_, head.size() + (view != nullptr ? bytes_in(*view) : 0),
                 extend_crc(0, bytes_of_text(head))};
  end_ += entry.local_record().size() + head.size();
  if (view != nullptr) {
    pass_row_major(*view, [&](std::span<const std::byte> bytes) {
      entry.crc = extend_crc(entry.crc, bytes);
      write_at(fd_, bytes, end_);
      end_ += bytes.size();
    });
  }
  write_at(fd_, bytes_of_text(str_cat(entry.local_record(), head)), entry.offset);
  return entry.directory_record();
}

void ZipWriter::add(std::string_view name, std::string_view head, const ops::View& view) {
  directory_ += write_entry(name, head, &view);
  ++listed_;
}

uint64_t ZipWriter::add_unlisted(std::string_view name, std::string_view contents) {
  const uint64_t offset = end_;
  write_entry(name, contents, nullptr);
  return offset;
}

void ZipWriter::finish(std::string_view comment) {
  const uint64_t size = directory_.size();
  // libzip 1.11 takes an empty directory for one only at the file's start, or in the 64-bit form.
  const bool is_all_unlisted = listed_ == 0 && end_ != 0;
  if (is_all_unlisted || listed_ >= UINT16_MAX || std::max(size, end_) >= kSeeZip64) {
    directory_ += "PK\6\6" + packed(uint64_t{44}, kZip64Version, kZip64Version, uint64_t{0},
                                    listed_, listed_, size, end_);
    directory_ += "PK\6\7" + packed(uint32_t{0}, end_ + size, uint32_t{1});
  }
  const auto count = static_cast<uint16_t>(std::min<uint64_t>(listed_, UINT16_MAX));
  const auto shortened = [](uint64_t value) {
    return static_cast<uint32_t>(std::min<uint64_t>(value, kSeeZip64));
  };
  directory_ += "PK\5\6" + packed(uint32_t{0}, count, count, shortened(size), shortened(end_),
                                  static_cast<uint16_t>(comment.size()));
  directory_ += comment;
  write_at(fd_, bytes_of_text(directory_), end_);
}

std::optional<std::string> read_unlisted(int fd, std::string_view name, uint64_t offset,
                                         uint64_t size) {
  const auto file_bytes = static_cast<uint64_t>(stat_file(fd).st_size);
  if (offset > file_bytes || size > file_bytes - offset) return std::nullopt;
  ZipEntry entry{name, offset, size};
  std::string record = entry.local_record();
  std::string contents(size, '\0');
  read_at(fd, std::as_writable_bytes(std::span(record)), offset);
  read_at(fd, std::as_writable_bytes(std::span(contents)), offset + record.size());
  entry.crc = extend_crc(0, bytes_of_text(contents));
  if (record != entry.local_record()) return std::nullopt;
  return contents;
}

}  // namespace tensord::formats
