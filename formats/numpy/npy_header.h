// The header of NumPy's .npy format: a magic string, a version, a length, and a Python dict.
#pragma once

#include <string>

#include "formats/tensor_io.h"

namespace tensord::formats {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct NpyHeader {
  std::uint64_t size = 0;  // Up to the data.
  Shape shape;
  std::string descr;                 // NumPy's name for the dtype, such as "<f4".
  std::optional<Encoding> encoding;  // Nothing for objects, strings, records and the like.
};

NpyHeader read_npy_header(const ByteReader& read);

// Refuses a dtype that NumPy lacks.
std::string format_npy_header(DType dtype, Dims shape);

}  // namespace tensord::formats
