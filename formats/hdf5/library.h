// libhdf5 with RAII and our errors.
#pragma once

#include <hdf5.h>

#include <utility>

#include "formats/hdf5/module.h"

namespace tensord::formats::hdf5 {

// Throws what is on libhdf5's error stack, as Unsupported if the file is too new for it.
[[noreturn]] void fail_library();

template <typename Result>
Result checked(Result result) {
  if (result < 0) fail_library();
  return result;
}

// Owns any kind of identifier.
class Id {
 public:
  explicit Id(hid_t id) : id_(checked(id)) {}
  Id(Id&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Id& operator=(Id&&) = delete;
  ~Id() {
    if (id_ >= 0) H5Idec_ref(id_);
  }

  operator hid_t() const noexcept { return id_; }  // NOLINT(google-explicit-constructor)

 private:
  hid_t id_;
};

// An open file. libhdf5 locks it with flock(), which a child process must not prolong.
class File {
 public:
  enum class Mode { kRead, kCreate };

  File(const std::string& path, Mode mode, std::size_t user_block_bytes = 0);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  operator hid_t() const noexcept { return id_; }  // NOLINT(google-explicit-constructor)

 private:
  hid_t id_;
  int fd_;
};

// The properties of a new file or group that keeps the order of its links.
Id ordered(hid_t kind);

// Room for values that libhdf5 reads. It frees the strings and lists that they point to. The type
// and the space must outlive it.
class Values {
 public:
  Values(hid_t type, hid_t space, std::size_t bytes)
      : type_(type), space_(space), bytes_(bytes + 1) {}
  Values(const Values&) = delete;
  Values& operator=(const Values&) = delete;
  ~Values() { H5Dvlen_reclaim(type_, space_, H5P_DEFAULT, data()); }

  std::byte* data() noexcept { return bytes_.data(); }

 private:
  hid_t type_;
  hid_t space_;
  std::vector<std::byte> bytes_;
};

// Nothing for the null space, which has no value at all.
std::optional<Shape> shape_of(hid_t space);

// A space of that shape, and the part of a dataset's space that a box is.
Id space_of(Dims shape);
Id part_of(hid_t dataset, Dims start, Dims shape);

// Cuts a shape into boxes of some thousand elements that follow each other in row-major order.
void for_each_batch(Dims shape, const std::function<void(Dims start, Dims shape)>& visit);

// h5py's own filter, which libhdf5 lacks.
void register_lzf();

// As in Module.
std::unique_ptr<Reader> open(const std::string& path, const Skip& skip);
Offsets lay_out(const std::string& path, FileContents contents);

}  // namespace tensord::formats::hdf5
