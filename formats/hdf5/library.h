// libhdf5 with RAII and our errors, and its types for our dtypes.
#pragma once

#include <hdf5.h>

#include <utility>

#include "formats/hdf5/module.h"

namespace tensord::formats::hdf5 {

// Throws what is on libhdf5's error stack.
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

  File(const std::string& path, Mode mode);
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

// As h5py has them: bool is an enum, and a complex number is a record of "r" and "i". Refuses
// bfloat16 and float8.
Id type_of(DType dtype);
std::optional<DType> dtype_of_type(hid_t type);

Id string_type();

// A space of that shape, and the part of a dataset's space that a chunk is.
Id space_of(Dims shape);
Id part_of(hid_t dataset, Dims start, Dims shape);

// As in Module.
std::unique_ptr<Reader> open(const std::string& path);
std::vector<std::uint64_t> lay_out(const std::string& path, std::span<const NamedView> tensors,
                                   const Metadata& metadata);

}  // namespace tensord::formats::hdf5
