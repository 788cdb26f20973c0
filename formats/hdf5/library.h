// libhdf5 with RAII and our errors, and its types for our dtypes.
#pragma once

#include <hdf5.h>

#include <mutex>

#include "formats/hdf5/module.h"

namespace tensord::formats::hdf5 {

// libhdf5 may be built without locks, and prints its errors unless told not to. Hold one of these
// around every use of it.
class Use {
 public:
  Use();

 private:
  std::unique_lock<std::recursive_mutex> lock_;
};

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

// As h5py has them: bool is an enum, and a complex number is a record of "r" and "i". Refuses
// bfloat16 and float8.
Id type_of(DType dtype);
std::optional<DType> dtype_of_type(hid_t type);

Id string_type();

// A space of that shape, and the part of a dataset's space that a chunk is.
Id space_of(Dims shape);
Id part_of(hid_t dataset, Dims start, Dims shape);

std::unique_ptr<Source> open(const std::string& path);
void write(const std::string& path, std::span<const NamedView> tensors, const Metadata& metadata);

}  // namespace tensord::formats::hdf5
