// libzip converts the entries' dates, which takes libc's lock on the time zone. So the calls that
// may do that hold the fork gate.
#include "formats/numpy/zip_archive.h"

#include <unistd.h>

#include <mutex>

#include "core/fail.h"
#include "os/fork_gate.h"

namespace tensord::formats {
namespace {

[[noreturn]] void fail_zip(zip_error_t* error) {
  if (zip_error_system_type(error) == ZIP_ET_SYS && zip_error_code_system(error) != 0) {
    throw os_error(zip_error_code_system(error), "the zip archive failed");
  }
  const int code = zip_error_code_zip(error);
  if (code == ZIP_ER_COMPNOTSUPP || code == ZIP_ER_ENCRNOTSUPP || code == ZIP_ER_NOPASSWD)
    fail(ErrorCode::kUnsupported, "libzip cannot read it: ", zip_error_strerror(error));
  fail_invalid("the zip archive is damaged or truncated: ", zip_error_strerror(error));
}

// What libzip reads. Its own files use stdio, whose buffer and position a forked child
// would apply to the shared descriptor when it exits.
struct Stream {
  int fd;
  zip_uint64_t size;
  zip_uint64_t position = 0;
  zip_error_t error{};

  zip_int64_t read(void* into, zip_uint64_t count) {
    const ssize_t done = TEMP_FAILURE_RETRY(pread(fd, into, count, static_cast<off_t>(position)));
    if (done < 0) zip_error_set(&error, ZIP_ER_READ, errno);
    if (done > 0) position += static_cast<zip_uint64_t>(done);
    return done;
  }

  zip_int64_t seek(void* request, zip_uint64_t length) {
    const zip_int64_t to = zip_source_seek_compute_offset(position, size, request, length, &error);
    if (to >= 0) position = static_cast<zip_uint64_t>(to);
    return to < 0 ? -1 : 0;
  }
};

zip_int64_t serve(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) noexcept {
  Stream& stream = *static_cast<Stream*>(state);
  switch (command) {
    case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_READ: return stream.read(data, length);
    case ZIP_SOURCE_SEEK: return stream.seek(data, length);
    case ZIP_SOURCE_TELL: return static_cast<zip_int64_t>(stream.position);
    case ZIP_SOURCE_ERROR: return zip_error_to_data(&stream.error, data, length);
    case ZIP_SOURCE_STAT:
      static_cast<zip_stat_t*>(data)->size = stream.size;
      static_cast<zip_stat_t*>(data)->valid |= ZIP_STAT_SIZE;
      return sizeof(zip_stat_t);
    case ZIP_SOURCE_FREE: delete &stream; return 0;
    default: return 0;  // Opening and closing the file are our caller's business.
  }
}

}  // namespace

ZipArchive::ZipArchive(int fd) {
  zip_error_t error{};
  const std::unique_ptr<zip_error_t, void (*)(zip_error_t*)> freed(&error, zip_error_fini);
  auto stream =
      std::make_unique<Stream>(Stream{fd, static_cast<zip_uint64_t>(stat_file(fd).st_size)});
  zip_source_t* const source = zip_source_function_create(serve, stream.get(), &error);
  if (source == nullptr) fail_zip(&error);
  std::ignore = stream.release();
  const std::lock_guard no_fork(kForkGate);
  archive_.reset(zip_open_from_source(source, ZIP_RDONLY, &error));
  if (archive_) return;
  zip_source_free(source);
  fail_zip(&error);
}

zip_stat_t ZipArchive::stat(zip_uint64_t index) const {
  const std::lock_guard no_fork(kForkGate);
  zip_stat_t status;
  // libzip would take a name with a control character for code page 437, and so change it.
  if (zip_stat_index(get(), index, ZIP_FL_ENC_RAW, &status) != 0 ||
      (!is_utf8(status.name) && zip_stat_index(get(), index, 0, &status) != 0))
    fail();
  return status;
}

void ZipArchive::fail() const { fail_zip(zip_get_error(get())); }

ZipReader::ZipReader(const ZipArchive& archive, zip_uint64_t index) {
  const std::lock_guard no_fork(kForkGate);
  file_.reset(zip_fopen_index(archive.get(), index, 0));
  if (!file_) archive.fail();
}

ByteReader ZipReader::bytes() const {
  return [this](std::span<std::byte> into) {
    if (read_some(into) != into.size()) fail_invalid("it is truncated");
  };
}

// libzip compares the checksum only on reading past the end.
void ZipReader::finish() const {
  std::byte extra{};
  if (read_some(writable_bytes_of(extra)) != 0) fail_invalid("it has trailing bytes");
}

std::size_t ZipReader::read_some(std::span<std::byte> into) const {
  const zip_int64_t count = into.empty() ? 0 : zip_fread(file_.get(), into.data(), into.size());
  if (count < 0) fail_zip(zip_file_get_error(file_.get()));
  return static_cast<std::size_t>(count);
}

}  // namespace tensord::formats
