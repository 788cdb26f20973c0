#include "formats/tensor_io.h"

#include <algorithm>
#include <bit>

#include "core/fail.h"
#include "core/file.h"
#include "ops/call.h"
#include "ops/convert.h"

namespace tensord::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::size_t kChunkBytes = 4 << 20;

void read_all(int fd, std::span<std::byte> into, std::uint64_t offset) {
  if (read_at(fd, into, offset) != into.size()) fail_invalid("it was truncated while being read");
}

std::size_t bytes_in(const ops::View& view) {
  return static_cast<std::size_t>(numel(view.shape)) * element_size(view.dtype);
}

}  // namespace

void read_row_major(int fd, std::uint64_t offset, DType stored, const ops::View& into) {
  const ops::Converter convert = ops::find_converter(into.dtype, stored);
  if (convert == nullptr) return read_all(fd, {into.data, bytes_in(into)}, offset);
  const auto count = static_cast<std::size_t>(numel(into.shape));
  const std::size_t width = element_size(stored);
  std::vector<std::byte> buffer(std::min(count * width, kChunkBytes));
  for (std::size_t done = 0; done < count; done += buffer.size() / width) {
    const std::size_t chunk = std::min(buffer.size() / width, count - done);
    read_all(fd, std::span(buffer).first(chunk * width), offset + done * width);
    convert(into.data + done * element_size(into.dtype), buffer.data(), chunk);
  }
}

void write_row_major(int fd, std::uint64_t offset, const ops::View& view) {
  const std::size_t bytes = bytes_in(view);
  if (is_contiguous(view.shape, view.strides)) return write_at(fd, {view.data, bytes}, offset);
  if (bytes <= kChunkBytes) {
    return write_row_major(fd, offset, ops::PrivateCopy(view, view.dtype).view());
  }
  // Halve the outermost dimension that can be.
  Shape shape(view.shape.begin(), view.shape.end());
  const auto d = static_cast<std::size_t>(
      std::find_if(shape.begin(), shape.end(), [](std::int64_t size) { return size > 1; }) -
      shape.begin());
  ops::View half{view.data, view.dtype, shape, view.strides};
  shape[d] /= 2;
  write_row_major(fd, offset, half);
  offset += bytes_in(half);
  half.data += shape[d] * view.strides[d] * static_cast<std::int64_t>(element_size(view.dtype));
  shape[d] = view.shape[d] - shape[d];
  write_row_major(fd, offset, half);
}

}  // namespace tensord::formats
