// Moving elements between a file and memory, with a few MiB to spare whatever their number.
#pragma once

#include <span>

#include "formats/source.h"
#include "ops/transfer.h"
#include "os/file.h"

namespace tensord::formats {

// Refuses anything else, without blocking on a pipe.
Fd open_regular_file(const std::string& path);

// Fills the buffer with the next bytes, or throws.
using ByteReader = std::function<void(std::span<std::byte>)>;

// Large reads are shared among the ops' threads, since one alone copies slower than a GPU takes it.
ByteReader reader_at(int fd, std::uint64_t offset);

struct Encoding {
  DType dtype = DType::kFloat32;
  bool big_endian = false;
  bool column_major = false;
};

void read_elements(const ByteReader& read, const Encoding& stored, const ops::View& into,
                   const Progress& progress);

// Takes the next bytes.
using ByteWriter = std::function<void(std::span<const std::byte>)>;

// In pieces that depend only on the view's shape and dtype.
void pass_row_major(const ops::View& view, const ByteWriter& write);

void write_row_major(int fd, std::uint64_t offset, const ops::View& view);

}  // namespace tensord::formats
