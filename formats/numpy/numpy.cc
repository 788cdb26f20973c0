#include "formats/numpy/numpy.h"

#include <algorithm>

#include "core/contents.h"
#include "core/fail.h"
#include "core/parse_number.h"
#include "formats/arrays.h"
#include "formats/numpy/npy_header.h"
#include "formats/numpy/zip_archive.h"
#include "formats/numpy/zip_writer.h"
#include "formats/safetensors_header.h"

namespace tensord::formats {
namespace {

constexpr std::string_view kSuffix = ".npy";

// The name of the unlisted entry that holds metadata too large for the comment. The comment then
// has this one key, with the entry's offset and size.
constexpr const char* kUnlistedKey = "tensord.metadata";

// The note of the entries that are files and not arrays, which np.load gives as bytes. It is a JSON
// object whose keys are those of uint8 members.
constexpr const char* kFilesKey = "tensord.files";

constexpr std::uint64_t kMaxUnlistedBytes = 1 << 30;

// Of the member: an array of no dtype of ours has a last dimension for its elements' bytes. Refuses
// a header that does not account for the rest of the file.
Layout layout_of(const NpyHeader& header, std::uint64_t file_bytes) {
  Shape shape = header.shape;
  if (!header.type.dtype) shape.push_back(header.type.size);
  Layout layout = contiguous_layout(std::move(shape), header.type.dtype.value_or(DType::kUInt8));
  if (header.size + nbytes(layout) != file_bytes) {
    fail_invalid(
        header.size + nbytes(layout) > file_bytes ? "it is truncated: " : "it has trailing bytes: ",
        "the header describes ", nbytes(layout), " bytes of data but there are ",
        file_bytes - header.size);
  }
  return layout;
}

NpyHeader read_array_header(const ByteReader& read) {
  std::optional<NpyHeader> header = read_npy_header(read);
  if (!header) fail_invalid("it is not a .npy array");
  return std::move(*header);
}

void read_array(const ByteReader& read, const NpyHeader& header, const ops::View& into,
                const Progress& progress) {
  if (const std::optional<DType> dtype = header.type.dtype) {
    return read_elements(read, {*dtype, header.type.code.starts_with('>'), header.column_major},
                         into, progress);
  }
  // In either order, an element's bytes follow each other.
  Shape shape(into.shape.begin(), into.shape.end());
  Strides strides(into.strides.begin(), into.strides.end());
  if (header.column_major && !shape.empty()) {
    std::reverse(shape.begin(), shape.end() - 1);
    std::reverse(strides.begin(), strides.end() - 1);
  }
  read_elements(read, {DType::kUInt8}, {into.data, into.dtype, shape, strides, into.accelerator},
                progress);
}

class Npy final : public Source {
 public:
  explicit Npy(const std::string& path)
      : file_(open_regular_file(path)), header_(read_array_header(reader_at(file_.get(), 0))) {
    if (!header_.type.dtype) {
      fail(ErrorCode::kUnsupported, "a tensor has no dtype for NumPy's ", quote(header_.descr),
           header_.type.has_objects ? "" : "; a bundle can hold it, so put it in an .npz");
    }
    tensors.push_back(
        {"", layout_of(header_, static_cast<std::uint64_t>(stat_file(file_.get()).st_size))});
  }

  void read(std::size_t /*index*/, const ops::View& into, const Progress& progress) override {
    read_array(reader_at(file_.get(), header_.size), header_, into, progress);
  }

 private:
  Fd file_;
  NpyHeader header_;
};

class Npz final : public Source {
 public:
  Npz(const std::string& path, const Skip& skip)
      : file_(open_regular_file(path)), archive_(file_.get()) {
    const auto count = static_cast<zip_uint64_t>(zip_get_num_entries(archive_.get(), 0));
    if (count > kMaxMembers) fail_invalid("it has more than ", kMaxMembers, " entries");
    read_comment();
    bool has_arrays = false;
    for (zip_uint64_t index = 0; index < count; ++index) {
      const zip_stat_t status = archive_.stat(index);
      std::string_view key = status.name;
      const bool is_named_array = key.ends_with(kSuffix);
      if (is_named_array) key.remove_suffix(kSuffix.size());
      try {
        has_arrays |= skip.covers(key) || add(status, key, is_named_array);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kUnsupported)
          fail(error.code(), "entry ", quote(status.name), ": ", error.what());
        refused.push_back({std::string(key), error.what()});
        has_arrays = true;
      }
    }
    if (count > 0 && !has_arrays && !metadata.contains(kFilesKey))
      fail_invalid("the zip archive has no array, so it is no .npz file");
    note_arrays(std::move(arrays_), metadata);
    const Metadata noted = noted_map(metadata, kFilesKey);
    files_.insert(noted.begin(), noted.end());
    if (files_ != noted) metadata[kFilesKey] = format_string_map(files_);
  }

  void read(std::size_t index, const ops::View& into, const Progress& progress) override {
    const auto context = [&] { return "entry " + quote(tensors[index].key); };
    with_context(context, [&] {
      const ZipReader entry(archive_, entries_[index].index);
      if (entries_[index].is_array) {
        read_array(entry.bytes(), read_array_header(entry.bytes()), into, progress);
      } else {
        read_elements(entry.bytes(), {DType::kUInt8}, into, progress);
      }
      entry.finish();
    });
  }

 private:
  struct Entry {
    zip_uint64_t index;
    bool is_array;
  };

  void read_comment() {
    int size = 0;
    const char* const text = zip_get_archive_comment(archive_.get(), &size, ZIP_FL_ENC_RAW);
    if (size <= 0) return;
    const std::string comment(text, static_cast<std::size_t>(size));
    if (!is_utf8(comment)) return refused.push_back({"comment", "it is not valid UTF-8"});
    metadata = parse_string_map(comment).value_or(Metadata{{"comment", comment}});
    const auto place = metadata.extract(kUnlistedKey);
    if (!place) return;
    const std::string_view numbers = place.mapped();
    const std::size_t space = numbers.find(' ');
    const auto offset = parse_number<std::uint64_t>(numbers.substr(0, space));
    const auto bytes = parse_number<std::uint64_t>(numbers.substr(space + 1));
    std::optional<Metadata> unlisted;
    if (offset && bytes && *bytes <= kMaxUnlistedBytes) {
      unlisted =
          parse_string_map(read_unlisted(file_.get(), kUnlistedKey, *offset, *bytes).value_or(""));
    }
    if (unlisted) return metadata.merge(*unlisted);
    refused.push_back({kUnlistedKey, "it is damaged, or was lost when the archive was rewritten"});
  }

  // As in np.load, the content tells an array. Returns whether it is one.
  bool add(const zip_stat_t& entry, std::string_view key, bool is_named_array) {
    if (!is_named_array && key.ends_with('/') && entry.size == 0) return false;  // A folder.
    std::optional<NpyHeader> header;
    if (entry.size >= kNpyMagic.size())
      header = read_npy_header(ZipReader(archive_, entry.index).bytes());
    if (header) {
      if (header->type.has_objects)
        fail(ErrorCode::kUnsupported, "it holds Python objects, which are pickled");
      const bool is_bytes = !header->type.dtype;
      if (const std::size_t most = kMaxRank - (is_bytes ? 1 : 0); header->shape.size() > most) {
        fail(ErrorCode::kUnsupported, "it has ", header->shape.size(),
             " dimensions, and the limit is ", most);
      }
      tensors.push_back(
          {str_cat(key, is_bytes ? kBytesSuffix : ""), layout_of(*header, entry.size)});
      if (is_bytes) arrays_.emplace(key, std::move(header->descr));
    } else if (key.starts_with("__MACOSX/")) {
      warnings.push_back(quote(entry.name) + " is macOS's record of a file, and is passed over");
      return false;
    } else if (is_named_array) {
      fail_invalid("it is not a .npy array");
    } else {
      tensors.push_back(
          {std::string(key),
           contiguous_layout({static_cast<std::int64_t>(entry.size)}, DType::kUInt8)});
      files_.emplace(key, "");
    }
    entries_.push_back({entry.index, header.has_value()});
    return header.has_value();
  }

  Fd file_;
  ZipArchive archive_;
  std::vector<Entry> entries_;  // For each tensor.
  Metadata arrays_;
  Metadata files_;
};

// Whether it would be loaded as the same member, if it were written without a header.
bool can_be_a_file(const NamedView& tensor) {
  const auto& [key, view, tied_to] = tensor;
  if (view.dtype != DType::kUInt8 || view.shape.size() != 1 || key.empty() ||
      key.ends_with(kSuffix) || key.ends_with('/') || key.ends_with("data.pkl") ||
      key.starts_with("__MACOSX/"))
    return false;
  const Shape few = {std::min(view.shape[0], std::ssize(kNpyMagic))};
  const ops::HostBytes start({view.data, view.dtype, few, view.strides, view.accelerator});
  return !std::ranges::equal(start.get(), std::as_bytes(std::span(kNpyMagic)));
}

}  // namespace

std::unique_ptr<Source> open_npy(const std::string& path) { return std::make_unique<Npy>(path); }

std::unique_ptr<Source> open_npz(const std::string& path, const Skip& skip) {
  return std::make_unique<Npz>(path, skip);
}

void write_npy(int fd, const ops::View& view) {
  const std::string header = format_npy_header(descr_of(view.dtype), view.shape);
  write_at(fd, std::as_bytes(std::span(header)), 0);
  write_row_major(fd, header.size(), view);
}

void write_npz(int fd, std::span<const NamedView> tensors, Metadata metadata) {
  for (const NamedView& tensor : tensors)  // Before gigabytes are written in vain.
    with_context([&] { return quote(tensor.key); }, [&] { descr_of(tensor.view.dtype); });
  const auto [arrays, tell_all] = find_arrays(tensors, metadata);
  if (tell_all) metadata.erase(kArraysKey);
  const Metadata files = noted_map(metadata, kFilesKey);

  ZipWriter archive(fd);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [key, view, tied_to] = tensors[i];
    if (const auto array = arrays.find(i); array != arrays.end()) {
      archive.add(str_cat(array->second.key, kSuffix),
                  format_npy_header(array->second.descr, view.shape.first(view.shape.size() - 1)),
                  view);
    } else if (files.contains(key) && can_be_a_file(tensors[i])) {
      archive.add(key, "", view);
    } else {
      archive.add(str_cat(key, kSuffix), format_npy_header(descr_of(view.dtype), view.shape), view);
    }
  }
  std::string comment = metadata.empty() ? "" : format_string_map(metadata);
  if (comment.size() > kMaxUnlistedBytes) {
    fail_invalid("the metadata and the ties take ", format_bytes(comment.size()), "; the limit is ",
                 format_bytes(kMaxUnlistedBytes));
  }
  if (comment.size() > ZipWriter::kMaxCommentBytes || metadata.contains(kUnlistedKey)) {
    const std::uint64_t offset = archive.add_unlisted(kUnlistedKey, comment);
    comment = format_string_map({{kUnlistedKey, str_cat(offset, " ", comment.size())}});
  }
  archive.finish(comment);
}

bool is_pytorch_archive(int fd) {
  return zip_name_locate(ZipArchive(fd).get(), "data.pkl", ZIP_FL_NODIR) >= 0;
}

}  // namespace tensord::formats
