// Reading a zip archive: libzip with RAII and our errors, on a descriptor, and safe beside fork().
#pragma once

#include <zip.h>

#include <memory>

#include "formats/tensor_io.h"

namespace tensord::formats {

class ZipArchive {
 public:
  // The descriptor must stay open.
  explicit ZipArchive(int fd);

  zip_t* get() const noexcept { return archive_.get(); }

  zip_stat_t stat(zip_uint64_t index) const;

  // Throws the error of the last call on get().
  [[noreturn]] void fail() const;

 private:
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive_{nullptr, zip_discard};
};

// One file of an archive, decompressed as it is read.
class ZipReader {
 public:
  ZipReader(const ZipArchive& archive, zip_uint64_t index);

  ByteReader bytes() const;

  // Refuses trailing bytes and a wrong checksum.
  void finish() const;

 private:
  std::size_t read_some(std::span<std::byte> into) const;

  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_{nullptr, zip_fclose};
};

}  // namespace tensord::formats
