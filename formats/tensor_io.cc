#include "formats/tensor_io.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>

#include "core/dtypes.h"
#include "core/fail.h"
#include "ops/loop/thread_pool.h"

namespace tensord::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::size_t kPieceBytes = 256 << 10;

void read_exactly(int fd, std::span<std::byte> into, std::uint64_t offset) {
  if (read_at(fd, into, offset) != into.size())
    fail_invalid("it is truncated at byte ", stat_file(fd).st_size);
}

// False if any piece failed.
bool read_in_parallel(int fd, std::span<std::byte> into, std::uint64_t offset) {
  std::atomic<bool> failed{false};
  const auto pieces = static_cast<std::int64_t>((into.size() + kPieceBytes - 1) / kPieceBytes);
  ops::parallel_for(pieces, ops::num_threads(), [&](ops::Tasks& tasks) {
    try {
      while (const std::optional<std::int64_t> piece = tasks.next()) {
        const std::size_t start = static_cast<std::size_t>(*piece) * kPieceBytes;
        read_exactly(fd, into.subspan(start, std::min(kPieceBytes, into.size() - start)),
                     offset + start);
      }
    } catch (const std::exception&) {
      failed = true;
    }
  });
  return !failed;
}

void swap_bytes(std::span<std::byte> bytes, DType dtype) {
  const std::size_t width = element_size(dtype) / (kind_of(dtype) == Kind::kComplex ? 2 : 1);
  for (std::size_t at = 0; at < bytes.size(); at += width)
    std::reverse(&bytes[at], &bytes[at] + width);
}

}  // namespace

Fd open_regular_file(const std::string& path) {
  Fd file = open_file(path, O_RDONLY | O_NONBLOCK);
  if (!S_ISREG(stat_file(file.get()).st_mode)) fail_invalid(quote(path), " is not a regular file");
  return file;
}

ByteReader reader_at(int fd, std::uint64_t offset) {
  return [fd, offset](std::span<std::byte> into) mutable {
    // Reading it again on this thread tells why it failed.
    if (into.size() <= kPieceBytes || !read_in_parallel(fd, into, offset))
      read_exactly(fd, into, offset);
    offset += into.size();
  };
}

void read_elements(const ByteReader& read, const Encoding& stored, const ops::View& into,
                   const Progress& progress) {
  // A model may have a million small tensors, for which the rest would cost more than the read.
  if (into.dtype == stored.dtype && !stored.big_endian && !stored.column_major &&
      into.accelerator == nullptr && bytes_in(into) <= kPieceBytes &&
      is_contiguous(into.shape, into.strides)) {
    read({into.data, bytes_in(into)});
    return progress(numel(into.shape));
  }
  // Column-major is row-major with the dimensions reversed.
  const Shape shape(into.shape.rbegin(), into.shape.rend());
  const Strides strides(into.strides.rbegin(), into.strides.rend());
  const ops::View reversed{into.data, into.dtype, shape, strides, into.accelerator};
  std::vector<std::byte> buffer;
  const auto read_chunk = [&](const ops::View& chunk) {
    const bool direct = chunk.dtype == stored.dtype && is_contiguous(chunk.shape, chunk.strides);
    const Layout layout = contiguous_layout({chunk.shape.begin(), chunk.shape.end()}, stored.dtype);
    if (!direct) buffer.resize(nbytes(layout));
    const std::span bytes(direct ? chunk.data : buffer.data(), nbytes(layout));
    read(bytes);
    if (stored.big_endian) swap_bytes(bytes, stored.dtype);
    if (!direct) ops::copy({chunk}, ops::view_of(bytes.data(), layout));
  };
  ops::for_each_chunk(stored.column_major ? reversed : into,
                      std::max(element_size(stored.dtype), element_size(into.dtype)),
                      [&](const ops::View& chunk, Dims /*start*/) {
                        ops::write_from_host(chunk, read_chunk);
                        progress(numel(chunk.shape));
                      });
}

void pass_row_major(const ops::View& view, const ByteWriter& write) {
  ops::for_each_chunk(view, element_size(view.dtype), [&](const ops::View& chunk, Dims /*start*/) {
    write(ops::HostBytes(chunk).get());
  });
}

void write_row_major(int fd, std::uint64_t offset, const ops::View& view) {
  pass_row_major(view, [&](std::span<const std::byte> bytes) {
    write_at(fd, bytes, offset);
    offset += bytes.size();
  });
}

}  // namespace tensord::formats
