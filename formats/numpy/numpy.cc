#include "formats/numpy/numpy.h"

#include <fcntl.h>
#include <zip.h>

#include <list>

#include "core/contents.h"
#include "core/fail.h"
#include "formats/numpy/npy_header.h"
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

using Archive = std::unique_ptr<zip_t, void (*)(zip_t*)>;

[[noreturn]] void fail_zip(zip_error_t* error) {
  if (zip_error_system_type(error) == ZIP_ET_SYS && zip_error_code_system(error) != 0) {
    throw os_error(zip_error_code_system(error), "the zip archive failed");
  }
  fail_invalid("the zip archive is damaged or truncated: ", zip_error_strerror(error));
}

Archive open_archive(const std::string& path, int flags) {
  int code = 0;
  Archive archive(zip_open(path.c_str(), flags, &code), zip_discard);
  if (archive) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::unique_ptr<zip_error_t, void (*)(zip_error_t*)> freed(&error, zip_error_fini);
  fail_zip(&error);
}

// One member of an archive, decompressed as it is read.
class Entry {
 public:
  Entry(zip_t* archive, zip_uint64_t index)
      : file_(zip_fopen_index(archive, index, 0), zip_fclose) {
    if (!file_) fail_zip(zip_get_error(archive));
  }

  ByteReader reader() const {
    return [this](std::span<std::byte> into) {
      if (read_some(into) != into.size()) fail_invalid("it is truncated");
    };
  }

  // The checksum is compared only on reading past the end.
  void finish() const {
    std::byte extra{};
    if (read_some(writable_bytes_of(extra)) != 0) fail_invalid("it has trailing bytes");
  }

 private:
  std::size_t read_some(std::span<std::byte> into) const {
    const zip_int64_t count = into.empty() ? 0 : zip_fread(file_.get(), into.data(), into.size());
    if (count < 0) fail_zip(zip_file_get_error(file_.get()));
    return static_cast<std::size_t>(count);
  }

  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_;
};

class Npz final : public Source {
 public:
  explicit Npz(const std::string& path) : archive_(open_archive(path, ZIP_RDONLY)) {
    const auto count = static_cast<zip_uint64_t>(zip_get_num_entries(archive_.get(), 0));
    if (count > kMaxMembers) fail_invalid("it has more than ", kMaxMembers, " entries");
    for (zip_uint64_t index = 0; index < count; ++index) {
      zip_stat_t status;
      if (zip_stat_index(archive_.get(), index, 0, &status) != 0)
        fail_zip(zip_get_error(archive_.get()));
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
      const Entry entry(archive_.get(), indices_[index]);
      const std::optional<Encoding> encoding = read_npy_header(entry.reader()).encoding;
      if (!encoding) fail_invalid("it changed while it was being read");
      read_elements(entry.reader(), *encoding, into, progress);
      entry.finish();
    });
  }

 private:
  void add(zip_uint64_t index, std::string_view name, std::uint64_t size) {
    if (!name.ends_with(kSuffix)) return skipped.push_back(quote(name) + " is not an array");
    name.remove_suffix(kSuffix.size());
    const NpyHeader header = read_npy_header(Entry(archive_.get(), index).reader());
    if (!header.encoding)
      return skipped.push_back(str_cat(quote(name), " has NumPy's dtype ", quote(header.descr)));
    tensors.push_back({std::string(name), layout_of(header, size)});
    indices_.push_back(index);
  }

  Archive archive_;
  std::vector<zip_uint64_t> indices_;
};

// libzip removes an archive that has no entries, so this writes its one record.
void write_empty_archive(const std::string& path, const std::string& comment) {
  const auto size = static_cast<std::uint16_t>(comment.size());
  const std::string record = "PK\5\6" + std::string(16, '\0') +
                             std::string(reinterpret_cast<const char*>(&size), sizeof size) +
                             comment;
  write_at(open_file(path, O_WRONLY).get(), std::as_bytes(std::span(record)), 0);
}

}  // namespace

std::unique_ptr<Source> open_npy(const std::string& path) { return std::make_unique<Npy>(path); }
std::unique_ptr<Source> open_npz(const std::string& path) { return std::make_unique<Npz>(path); }

void write_npy(int fd, const ops::View& view) {
  const std::string header = format_npy_header(view.dtype, view.shape);
  write_at(fd, std::as_bytes(std::span(header)), 0);
  write_row_major(fd, header.size(), view);
}

void write_npz(const std::string& path, std::span<const NamedView> tensors,
               const Metadata& metadata) {
  const std::string comment = metadata.empty() ? "" : format_string_map(metadata);
  if (comment.size() > UINT16_MAX)
    fail_invalid("the metadata takes ", comment.size(), " bytes, but .npz has room for ",
                 UINT16_MAX);
  if (tensors.empty()) return write_empty_archive(path, comment);

  // libzip reads them all when the archive is closed.
  std::list<std::string> headers;
  std::list<ops::HostBytes> elements;
  Archive archive = open_archive(path, ZIP_CREATE | ZIP_TRUNCATE);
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
      fail_zip(zip_get_error(archive.get()));
    }
  }
  if (zip_set_archive_comment(archive.get(), comment.data(),
                              static_cast<zip_uint16_t>(comment.size())) != 0 ||
      zip_close(archive.get()) != 0) {
    fail_zip(zip_get_error(archive.get()));
  }
  [[maybe_unused]] const zip_t* const closed = archive.release();
}

bool is_pytorch_archive(const std::string& path) {
  return zip_name_locate(open_archive(path, ZIP_RDONLY).get(), "data.pkl", ZIP_FL_NODIR) >= 0;
}

}  // namespace tensord::formats
