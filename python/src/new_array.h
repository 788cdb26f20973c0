// NumPy arrays, by way of NumPy's C API.
#pragma once

#include <memory>
#include <span>

#include "python/src/bridge.h"

namespace tensord::python {

// A writable, contiguous NumPy array that keeps `memory` alive. It is several times quicker than
// any constructor that NumPy gives to Python code.
nb::object new_array(std::shared_ptr<std::byte> memory, std::span<const std::int64_t> shape,
                     nb::handle dtype);

// The same for memory that `base` keeps alive. NumPy lets nobody make a read-only one writable.
nb::object view_array(const std::byte* data, std::span<const std::int64_t> shape, nb::handle dtype,
                      nb::handle base, bool is_writable);

// Such a base, which keeps a copy of `owner`.
template <typename Owner>
nb::object owner_of(Owner&& owner) {
  using Kept = std::remove_cvref_t<Owner>;
  return nb::capsule(new Kept(std::forward<Owner>(owner)),
                     [](void* kept) noexcept { delete static_cast<Kept*>(kept); });
}

// NumPy's counterpart. Raises Unsupported for one that needs ml_dtypes, if that is missing.
nb::handle numpy_dtype(DType dtype);

// An array's elements, for as long as it lives and is not resized.
struct PlainBytes {
  template <typename T>
  std::span<const T> as() const noexcept {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  std::span<const std::byte> bytes;
  std::span<const std::int64_t> shape;
};

// Nothing unless the value is an ordinary, row-major array of that dtype.
std::optional<PlainBytes> contiguous_array(nb::handle value, DType dtype);

// As numpy.empty(shape, bool), and the address of its elements.
std::pair<nb::object, std::byte*> new_bool_array(std::span<const std::int64_t> shape);

}  // namespace tensord::python
