#include "formats/safetensors.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "core/contents.h"
#include "core/fail.h"
#include "formats/safetensors_header.h"
#include "formats/tensor_io.h"

namespace tensord::formats {
namespace {

// Our two notes in a file's metadata, each a JSON object of strings.

// From each tied key to the one that it is tied to. The format has no ties, so such a tensor is
// also written out in full, for other readers.
constexpr const char* kTiesKey = "tensord.ties";

// Many loaders insist on a "format" that they know. This note says that the file's is ours, and has
// whatever the bundle itself had under the keys that we write.
constexpr const char* kDisplacedKey = "tensord.displaced";
constexpr const char* kFormatKey = "format";
constexpr std::array<std::string_view, 4> kKnownFormats = {"pt", "tf", "flax", "mlx"};

Metadata with_notes(Metadata metadata, std::span<const NamedView> tensors) {
  const auto format = metadata.find(kFormatKey);
  if (format == metadata.end() || std::ranges::count(kKnownFormats, format->second) == 0 ||
      metadata.contains(kTiesKey) || metadata.contains(kDisplacedKey)) {
    Metadata displaced;
    for (const char* key : {kFormatKey, kTiesKey, kDisplacedKey})
      displaced.insert(metadata.extract(key));
    metadata[kFormatKey] = "pt";
    metadata[kDisplacedKey] = format_string_map(displaced);
  }
  // Unlike the note of formats/ties.h, this one also holds where the file is one shard of several.
  Metadata ties;
  for (const NamedView& tensor : tensors) {
    if (tensor.tied_to) ties[tensor.key] = tensors[*tensor.tied_to].key;
  }
  if (!ties.empty()) metadata[kTiesKey] = format_string_map(ties);
  return metadata;
}

// Undoes with_notes(), and returns the ties.
Metadata remove_notes(Metadata& metadata) {
  const auto take = [&](const char* key) {
    const auto note = metadata.find(key);
    auto map = note != metadata.end() ? parse_string_map(note->second) : std::nullopt;
    if (map) metadata.erase(note);
    return map;
  };
  Metadata ties = take(kTiesKey).value_or(Metadata());
  if (std::optional<Metadata> displaced = take(kDisplacedKey)) {
    // Any other value is that of a tool which has since rewritten the file.
    const auto format = metadata.find(kFormatKey);
    if (format != metadata.end() && format->second == "pt") metadata.erase(format);
    metadata.merge(*displaced);
  }
  return ties;
}

// With offsets from the start of the file.
Header read_header(int fd, std::uint64_t file_bytes) {
  std::uint64_t header_bytes = 0;
  if (read_at(fd, writable_bytes_of(header_bytes), 0) != sizeof header_bytes) {
    fail_invalid("it is truncated: ", file_bytes, " bytes are too few for a safetensors file");
  }
  if (header_bytes > kMaxHeaderBytes)
    fail_invalid("its header has ", header_bytes, " bytes; the limit is ", kMaxHeaderBytes);
  const std::uint64_t data_start = sizeof header_bytes + header_bytes;
  if (data_start > file_bytes) {
    fail_invalid("it is truncated: the header ends at byte ", data_start, " but the file has ",
                 file_bytes);
  }
  std::uint64_t offset = sizeof header_bytes;
  const auto read = [&](std::span<std::byte> into) {
    const std::size_t size =
        read_at(fd, into.first(std::min(into.size(), data_start - offset)), offset);
    offset += size;
    return size;
  };
  Header header = parse_safetensors_header(read, file_bytes - data_start);
  for (HeaderEntry& tensor : header.tensors) tensor.file_offset += data_start;
  return header;
}

// What changes when a file is replaced or rewritten.
auto identity_of(const struct stat& file) {
  return std::tuple(file.st_dev, file.st_ino, file.st_size, file.st_mtim.tv_sec,
                    file.st_mtim.tv_nsec);
}

// One file or several. There may be more than a process can have open, so only the one that was
// used last stays open, and each is checked to be the same when it is opened again.
class Safetensors final : public Source {
 public:
  explicit Safetensors(std::span<const Shard> shards) {
    std::size_t listed = 0;
    for (const Shard& shard : shards) listed += shard.keys.size();
    tensors.reserve(listed);
    Metadata ties;
    std::vector<std::size_t> unlisted;
    for (const Shard& shard : shards) {
      const std::size_t first = tensors.size();
      if (shard.keys.empty()) {
        ties.merge(add_file(shard.path));
      } else {
        ties.merge(
            with_context("shard " + quote(shard.path), [&] { return add_file(shard.path); }));
        compare_with_index(shard, first, unlisted);
      }
    }
    if (!unlisted.empty()) drop_copies(shards, unlisted);
    if (!ties.empty()) restore_ties(ties);
  }

  void read(std::size_t index, const ops::View& into, const Progress& progress) override {
    const Encoding encoding{tensors[index].layout.dtype};
    if (extents_[index].bytes > kRunBytes) {
      const std::shared_ptr<Fd> file = file_of(index);
      return read_elements(reader_at(file->get(), extents_[index].offset), encoding, into,
                           progress);
    }
    const std::byte* next = read_ahead(index);
    const auto copy = [&next](std::span<std::byte> part) {
      std::copy_n(std::exchange(next, next + part.size()), part.size(), part.begin());
    };
    read_elements(copy, encoding, into, progress);
  }

 private:
  struct File {
    std::string path;
    struct stat status;
  };

  struct Extent {
    std::size_t file = 0;
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
  };

  static constexpr std::uint64_t kRunBytes = 64 << 10;

  // Returns its note of ties.
  Metadata add_file(const std::string& path) {
    open_index_ = files_.size();
    open_file_ = std::make_shared<Fd>(open_regular_file(path));
    files_.push_back({path, stat_file(open_file_->get())});
    Header header =
        read_header(open_file_->get(), static_cast<std::uint64_t>(files_.back().status.st_size));
    if (tensors.size() + header.tensors.size() > kMaxMembers)
      fail_invalid("there are more than ", kMaxMembers, " tensors");
    if (tensors.empty()) tensors.reserve(header.tensors.size());
    for (HeaderEntry& entry : header.tensors) {
      if (!entry.refusal.empty()) refused.push_back({entry.key, std::move(entry.refusal)});
      extents_.push_back({open_index_, entry.file_offset, nbytes(entry.layout)});
      tensors.push_back({std::move(entry.key), std::move(entry.layout)});
    }
    Metadata ties = remove_notes(header.metadata);
    metadata.merge(header.metadata);
    return ties;
  }

  std::shared_ptr<Fd> file_of(std::size_t index) {
    if (extents_[index].file == open_index_) return open_file_;
    const File& file = files_[extents_[index].file];
    Fd again = open_regular_file(file.path);
    if (identity_of(stat_file(again.get())) != identity_of(file.status))
      fail_invalid("the shard ", quote(file.path), " changed while it was being loaded");
    open_index_ = extents_[index].file;
    return open_file_ = std::make_shared<Fd>(std::move(again));
  }

  // A small tensor's bytes. One system call also fetches those that directly follow it.
  const std::byte* read_ahead(std::size_t index) {
    const Extent& wanted = extents_[index];
    if (index < run_start_ || index >= run_end_) {
      std::uint64_t bytes = 0;
      std::size_t end = index;
      while (end < extents_.size() && extents_[end].file == wanted.file &&
             extents_[end].offset == wanted.offset + bytes &&
             bytes + extents_[end].bytes <= kRunBytes)
        bytes += extents_[end++].bytes;
      run_end_ = 0;  // In case the read fails.
      run_.resize(bytes);
      reader_at(file_of(index)->get(), wanted.offset)(run_);
      run_start_ = index;
      run_end_ = end;
    }
    return run_.data() + (wanted.offset - extents_[run_start_].offset);
  }

  // The shard's tensors are those from `first` on. Notes those that the index does not put there.
  void compare_with_index(const Shard& shard, std::size_t first,
                          std::vector<std::size_t>& unlisted) const {
    std::unordered_set<std::string_view> missing(shard.keys.begin(), shard.keys.end());
    for (std::size_t i = first; i < tensors.size(); ++i) {
      if (missing.erase(tensors[i].key) == 0) unlisted.push_back(i);
    }
    for (const std::string& key : shard.keys) {
      if (missing.contains(key))
        fail_invalid("the index puts ", quote(key), " in ", quote(shard.path), ", which lacks it");
    }
  }

  // Where several shards have a key, the index decides. One that it omits is loaded, as by
  // transformers, unless shards disagree on it.
  void drop_copies(std::span<const Shard> shards, std::span<const std::size_t> unlisted) {
    std::unordered_map<std::string_view, std::optional<std::size_t>> kept;  // None if it is listed.
    for (const std::size_t i : unlisted) kept.emplace(tensors[i].key, i);
    for (const Shard& shard : shards) {
      for (const std::string& key : shard.keys) {
        if (const auto found = kept.find(key); found != kept.end()) found->second.reset();
      }
    }
    std::vector<bool> is_copy(tensors.size());
    for (const std::size_t i : unlisted) {
      const std::optional<std::size_t> original = kept.at(tensors[i].key);
      is_copy[i] = original != i;
      if (is_copy[i] && original && !same_contents(*original, i)) {
        fail_invalid(quote(tensors[i].key), " differs between ",
                     quote(files_[extents_[*original].file].path), " and ",
                     quote(files_[extents_[i].file].path),
                     "; add the one that counts to the index");
      }
    }
    std::size_t count = 0;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (is_copy[i]) continue;
      std::swap(tensors[count], tensors[i]);
      extents_[count++] = extents_[i];
    }
    tensors.resize(count);
    extents_.resize(count);
  }

  // Another tool may have changed a tensor and kept our note, so the bytes have the last word.
  void restore_ties(const Metadata& ties) {
    std::unordered_map<std::string_view, std::size_t> positions(tensors.size());
    for (const StoredTensor& tensor : tensors)
      positions.emplace(tensor.key, &tensor - tensors.data());
    for (const auto& [key, other] : ties) {
      if (!positions.contains(key) || !positions.contains(other) || key == other) continue;
      const auto [first, second] = std::minmax(positions.at(key), positions.at(other));
      if (same_contents(first, second)) tensors[second].tied_to = first;
    }
    for (StoredTensor& tensor : tensors) {
      if (tensor.tied_to)
        tensor.tied_to = tensors[*tensor.tied_to].tied_to.value_or(*tensor.tied_to);
    }
  }

  bool same_contents(std::size_t a, std::size_t b) {
    if (tensors[a].layout != tensors[b].layout) return false;
    const std::array files = {file_of(a), file_of(b)};
    const std::array readers = {reader_at(files[0]->get(), extents_[a].offset),
                                reader_at(files[1]->get(), extents_[b].offset)};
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

  std::vector<File> files_;
  std::vector<Extent> extents_;  // Of each tensor.
  std::size_t open_index_ = 0;
  std::shared_ptr<Fd> open_file_;
  std::vector<std::byte> run_;  // The bytes of the tensors from `run_start_` to before `run_end_`.
  std::size_t run_start_ = 0;
  std::size_t run_end_ = 0;
};

}  // namespace

std::unique_ptr<Source> open_safetensors(std::span<const Shard> files) {
  return std::make_unique<Safetensors>(files);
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

  const std::string header =
      format_safetensors_header(tensors, offsets, with_notes(metadata, tensors));
  const std::uint64_t header_bytes = header.size();
  write_at(fd, bytes_of(header_bytes), 0);
  write_at(fd, std::as_bytes(std::span(header)), sizeof header_bytes);
  for (const std::size_t i : order)
    write_row_major(fd, sizeof header_bytes + header_bytes + offsets[i], tensors[i].view);
}

}  // namespace tensord::formats
