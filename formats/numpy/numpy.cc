#include "formats/numpy/numpy.h"

#include <list>

#include "core/contents.h"
#include "core/fail.h"
#include "formats/numpy/npy_header.h"
#include "formats/numpy/zip_archive.h"
#include "formats/safetensors_header.h"

namespace tensord::formats {
namespace {

constexpr std::string_view kSuffix = ".npy";

// Refuses a header that does not account for the rest of the file.
Layout layout_of(const NpyHeader& header, std::uint64_t file_bytes) {
  Layout layout = contiguous_layout(header.shape, header.encoding.value().dtype);
  if (header.size + nbytes(layout) != file_bytes) {
    fail_invalid(
        header.size + nbytes(layout) > file_bytes ? "it is truncated: " : "it has trailing bytes: ",
        "the header describes ", nbytes(layout), " bytes of data but there are ",
        file_bytes - header.size);
  }
  return layout;
}

class Npy final : public Source {
 public:
  explicit Npy(const std::string& path)
      : file_(open_regular_file(path)), header_(read_npy_header(reader_at(file_.get(), 0))) {
    if (!header_.encoding)
      fail(ErrorCode::kUnsupported, "tensord has no dtype for NumPy's ", quote(header_.descr));
    tensors.push_back(
        {"", layout_of(header_, static_cast<std::uint64_t>(stat_file(file_.get()).st_size))});
  }

  void read(std::size_t /*index*/, const ops::View& into, const Progress& progress) override {
    read_elements(reader_at(file_.get(), header_.size), header_.encoding.value(), into, progress);
  }

 private:
  Fd file_;
  NpyHeader header_;
};

class Npz final : public Source {
 public:
  explicit Npz(const std::string& path)
      : file_(open_regular_file(path)), archive_(file_.get(), ZIP_RDONLY) {
    const auto count = static_cast<zip_uint64_t>(zip_get_num_entries(archive_.get(), 0));
    if (count > kMaxMembers) fail_invalid("it has more than ", kMaxMembers, " entries");
    for (zip_uint64_t index = 0; index < count; ++index) {
      const zip_stat_t status = archive_.stat(index);
      with_context("entry " + quote(status.name), [&] { add(index, status.name, status.size); });
    }
    if (count > 0 && tensors.empty())
      fail_invalid("the zip archive has no array of numbers: ", skipped.front());
    int size = 0;
    const char* const comment = zip_get_archive_comment(archive_.get(), &size, ZIP_FL_ENC_RAW);
    if (size > 0)
      metadata = parse_string_map({comment, static_cast<std::size_t>(size)}).value_or(Metadata());
  }

  void read(std::size_t index, const ops::View& into, const Progress& progress) override {
    with_context("entry " + quote(tensors[index].key), [&] {
      const ZipReader entry(archive_, indices_[index]);
      const std::optional<Encoding> encoding = read_npy_header(entry.bytes()).encoding;
      if (!encoding) fail_invalid("it changed while it was being read");
      read_elements(entry.bytes(), *encoding, into, progress);
      entry.finish();
    });
  }

 private:
  void add(zip_uint64_t index, std::string_view name, std::uint64_t size) {
    if (!name.ends_with(kSuffix)) return skipped.push_back(quote(name) + " is not an array");
    name.remove_suffix(kSuffix.size());
    const NpyHeader header = read_npy_header(ZipReader(archive_, index).bytes());
    if (!header.encoding)
      return skipped.push_back(str_cat(quote(name), " has NumPy's dtype ", quote(header.descr)));
    tensors.push_back({std::string(name), layout_of(header, size)});
    indices_.push_back(index);
  }

  Fd file_;
  ZipArchive archive_;
  std::vector<zip_uint64_t> indices_;
};

// libzip removes an archive that has no entries, so this writes its one record.
void write_empty_archive(int fd, const std::string& comment) {
  const auto size = static_cast<std::uint16_t>(comment.size());
  const std::string record = "PK\5\6" + std::string(16, '\0') +
                             std::string(reinterpret_cast<const char*>(&size), sizeof size) +
                             comment;
  write_at(fd, std::as_bytes(std::span(record)), 0);
}

}  // namespace

std::unique_ptr<Source> open_npy(const std::string& path) { return std::make_unique<Npy>(path); }
std::unique_ptr<Source> open_npz(const std::string& path) { return std::make_unique<Npz>(path); }

void write_npy(int fd, const ops::View& view) {
  const std::string header = format_npy_header(view.dtype, view.shape);
  write_at(fd, std::as_bytes(std::span(header)), 0);
  write_row_major(fd, header.size(), view);
}

void write_npz(int fd, std::span<const NamedView> tensors, const Metadata& metadata) {
  const std::string comment = metadata.empty() ? "" : format_string_map(metadata);
  if (comment.size() > UINT16_MAX)
    fail_invalid("the metadata takes ", comment.size(), " bytes, but .npz has room for ",
                 UINT16_MAX);
  if (tensors.empty()) return write_empty_archive(fd, comment);

  // libzip reads them all in finish().
  std::list<std::string> headers;
  std::list<ops::HostBytes> elements;
  ZipArchive archive(fd, ZIP_TRUNCATE);
  for (const NamedView& tensor : tensors) {
    const ops::View& view = tensor.view;
    std::string& header = headers.emplace_back(
        with_context(quote(tensor.key), [&] { return format_npy_header(view.dtype, view.shape); }));
    std::byte* const data = elements.emplace_back(view).get().data();
    const std::array<zip_buffer_fragment_t, 2> parts = {
        {{reinterpret_cast<zip_uint8_t*>(header.data()), header.size()},
         {reinterpret_cast<zip_uint8_t*>(data), bytes_in(view)}}};
    zip_source_t* const source =
        zip_source_buffer_fragment(archive.get(), parts.data(), bytes_in(view) > 0 ? 2 : 1, 0);
    const zip_int64_t index =
        source == nullptr ? -1
                          : zip_file_add(archive.get(), str_cat(tensor.key, kSuffix).c_str(),
                                         source, ZIP_FL_ENC_UTF_8);
    if (index < 0) zip_source_free(source);
    if (index < 0 || zip_set_file_compression(archive.get(), static_cast<zip_uint64_t>(index),
                                              ZIP_CM_STORE, 0) != 0) {
      archive.fail();
    }
  }
  if (zip_set_archive_comment(archive.get(), comment.data(),
                              static_cast<zip_uint16_t>(comment.size())) != 0) {
    archive.fail();
  }
  archive.finish();
}

bool is_pytorch_archive(int fd) {
  return zip_name_locate(ZipArchive(fd, ZIP_RDONLY).get(), "data.pkl", ZIP_FL_NODIR) >= 0;
}

}  // namespace tensord::formats
