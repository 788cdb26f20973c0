#include "formats/safetensors.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/fail.h"
#include "formats/safetensors_header.h"
#include "formats/tensor_io.h"

namespace tensord::formats {
namespace {

// With offsets from the start of the file.
Header read_header(int fd) {
  const auto file_bytes = static_cast<std::uint64_t>(stat_file(fd).st_size);
  std::uint64_t header_bytes = 0;
  if (read_at(fd, writable_bytes_of(header_bytes), 0) != sizeof header_bytes) {
    fail_invalid("it is truncated: ", file_bytes, " bytes are too few for a safetensors file");
  }
  if (header_bytes > kMaxJsonBytes) {
    fail_invalid(
        "it is not a safetensors file, nor of another known format: its header would have ",
        header_bytes, " bytes, and the limit is ", kMaxJsonBytes);
  }
  const std::uint64_t data_start = sizeof header_bytes + header_bytes;
  if (data_start > file_bytes) {
    fail_invalid("it is truncated: the header ends at byte ", data_start, " but the file has ",
                 file_bytes);
  }
  std::string text(header_bytes, ' ');
  read_at(fd, std::as_writable_bytes(std::span(text)), sizeof header_bytes);
  Header header = parse_safetensors_header(text, file_bytes - data_start);
  for (HeaderEntry& tensor : header.tensors) tensor.file_offset += data_start;
  return header;
}

// One file or several. They all stay open, so that what is read is what was checked.
class Safetensors final : public Source {
 public:
  void add_file(const std::string& path) {
    const int fd = files_.emplace_back(open_regular_file(path)).get();
    Header header = read_header(fd);
    for (HeaderEntry& entry : header.tensors) {
      positions_.emplace(entry.key, tensors.size());
      tensors.push_back({std::move(entry.key), std::move(entry.layout)});
      starts_.push_back({fd, entry.file_offset});
    }
    if (const auto ties = header.metadata.extract(kTiesKey)) restore_ties(ties.mapped());
    metadata.merge(header.metadata);
  }

  bool has(const std::string& key) const { return positions_.contains(key); }

  void read(std::size_t index, const ops::View& into, const Progress& progress) override {
    read_elements(reader_of(index), {tensors[index].layout.dtype}, into, progress);
  }

 private:
  struct DataStart {
    int fd;
    std::uint64_t offset;
  };

  ByteReader reader_of(std::size_t index) const {
    return reader_at(starts_[index].fd, starts_[index].offset);
  }

  // Another tool may have changed a tensor and kept our note, so the bytes have the last word.
  void restore_ties(const std::string& note) {
    for (const auto& [key, other] : parse_string_map(note).value_or(Metadata())) {
      if (!has(key) || !has(other) || key == other) continue;
      const auto [first, second] = std::minmax(positions_.at(key), positions_.at(other));
      if (same_contents(first, second)) tensors[second].tied_to = first;
    }
    for (StoredTensor& tensor : tensors) {
      if (tensor.tied_to)
        tensor.tied_to = tensors[*tensor.tied_to].tied_to.value_or(*tensor.tied_to);
    }
  }

  bool same_contents(std::size_t a, std::size_t b) const {
    if (tensors[a].layout != tensors[b].layout) return false;
    const std::array readers = {reader_of(a), reader_of(b)};
    std::array<std::string, 2> chunks;
    for (std::uint64_t left = nbytes(tensors[a].layout); left > 0 && chunks[0] == chunks[1];
         left -= chunks[0].size()) {
      for (std::size_t i = 0; i < 2; ++i) {
        chunks[i].resize(std::min<std::uint64_t>(left, 256 << 10));
        readers[i](std::as_writable_bytes(std::span(chunks[i])));
      }
    }
    return chunks[0] == chunks[1];
  }

  std::vector<Fd> files_;
  std::vector<DataStart> starts_;
  std::unordered_map<std::string, std::size_t> positions_;
};

}  // namespace

std::unique_ptr<Source> open_safetensors(std::span<const Shard> files) {
  auto source = std::make_unique<Safetensors>();
  for (const Shard& file : files) {
    if (file.keys.empty()) {
      source->add_file(file.path);
    } else {
      with_context("shard " + quote(file.path), [&] { source->add_file(file.path); });
    }
  }
  for (const Shard& file : files) {
    for (const std::string& key : file.keys) {
      if (!source->has(key))
        fail_invalid("the index puts ", quote(key), " in ", quote(file.path), ", which lacks it");
    }
  }
  return source;
}

void write_safetensors(int fd, std::span<const NamedView> tensors, const Metadata& metadata) {
  // The format allows no padding, so the widest elements go first to keep every tensor aligned.
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return element_size(tensors[a].view.dtype) > element_size(tensors[b].view.dtype);
  });
  std::vector<std::uint64_t> offsets(tensors.size());
  for (std::uint64_t end = 0; const std::size_t i : order)
    offsets[i] = std::exchange(end, end + bytes_in(tensors[i].view));

  const std::string header = format_safetensors_header(tensors, offsets, metadata);
  const std::uint64_t header_bytes = header.size();
  write_at(fd, bytes_of(header_bytes), 0);
  write_at(fd, std::as_bytes(std::span(header)), sizeof header_bytes);
  for (const std::size_t i : order)
    write_row_major(fd, sizeof header_bytes + header_bytes + offsets[i], tensors[i].view);
}

}  // namespace tensord::formats
