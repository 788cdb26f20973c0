#include "formats/tensor_io.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>

#include "core/dtypes.h"
#include "core/fail.h"
#include "ops/call.h"

namespace tensord::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::int64_t kChunkElements = 1 << 20;

// Halves the outermost dimension that can be.
void split_chunks(const ops::View& view, Shape& start,
                  const std::function<void(const ops::View&, Dims)>& visit) {
  if (numel(view.shape) <= kChunkElements) return visit(view, start);
  Shape shape(view.shape.begin(), view.shape.end());
  std::size_t d = 0;
  while (shape[d] == 1) ++d;
  const std::int64_t first = shape[d] / 2;
  ops::View half{view.data, view.dtype, shape, view.strides};
  shape[d] = first;
  split_chunks(half, start, visit);
  half.data += first * view.strides[d] * static_cast<std::int64_t>(element_size(view.dtype));
  shape[d] = view.shape[d] - first;
  start[d] += first;
  split_chunks(half, start, visit);
  start[d] -= first;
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

std::size_t bytes_in(const ops::View& view) {
  return static_cast<std::size_t>(numel(view.shape)) * element_size(view.dtype);
}

void for_each_chunk(const ops::View& view,
                    const std::function<void(const ops::View&, Dims)>& visit) {
  Shape start(view.shape.size());
  if (numel(view.shape) > 0) split_chunks(view, start, visit);
}

ByteReader reader_at(int fd, std::uint64_t offset) {
  return [fd, offset](std::span<std::byte> into) mutable {
    if (read_at(fd, into, offset) != into.size())
      fail_invalid("it is truncated at byte ", stat_file(fd).st_size);
    offset += into.size();
  };
}

void read_elements(const ByteReader& read, const Encoding& stored, const ops::View& into,
                   const Progress& progress) {
  // Column-major is row-major with the dimensions reversed.
  const Shape shape(into.shape.rbegin(), into.shape.rend());
  const Strides strides(into.strides.rbegin(), into.strides.rend());
  std::vector<std::byte> buffer;
  for_each_chunk(stored.column_major ? ops::View{into.data, into.dtype, shape, strides} : into,
                 [&](const ops::View& chunk, Dims /*start*/) {
                   const bool direct =
                       chunk.dtype == stored.dtype && is_contiguous(chunk.shape, chunk.strides);
                   const Layout layout =
                       contiguous_layout({chunk.shape.begin(), chunk.shape.end()}, stored.dtype);
                   if (!direct) buffer.resize(nbytes(layout));
                   const std::span bytes(direct ? chunk.data : buffer.data(), nbytes(layout));
                   read(bytes);
                   if (stored.big_endian) swap_bytes(bytes, stored.dtype);
                   if (!direct) ops::copy({chunk}, ops::view_of(bytes.data(), layout));
                   progress(numel(chunk.shape));
                 });
}

void write_row_major(int fd, std::uint64_t offset, const ops::View& view) {
  for_each_chunk(view, [&](const ops::View& chunk, Dims /*start*/) {
    std::optional<ops::PrivateCopy> copy;
    const ops::View dense =
        is_contiguous(chunk.shape, chunk.strides) ? chunk : copy.emplace(chunk, chunk.dtype).view();
    write_at(fd, {dense.data, bytes_in(dense)}, offset);
    offset += bytes_in(dense);
  });
}

}  // namespace tensord::formats
