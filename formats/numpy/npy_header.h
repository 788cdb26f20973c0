// The header of NumPy's .npy format: a magic string, a version, a length, and a Python dict.
#pragma once

#include <string>

#include "formats/numpy/value_type.h"
#include "formats/tensor_io.h"

namespace tensord::formats {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct NpyHeader {
  std::uint64_t size = 0;  // Up to the data.
  Shape shape;
  std::string descr;  // The type as it is spelled, such as '<f4' with its quotes. In UTF-8.
  ValueType type;
  bool column_major = false;
};

// Nothing if it lacks the magic string, which is then all that has been read.
std::optional<NpyHeader> read_npy_header(const ByteReader& read);

// Refuses a dtype that NumPy lacks.
std::string descr_of(DType dtype);

std::string format_npy_header(std::string_view descr, Dims shape);

}  // namespace tensord::formats
