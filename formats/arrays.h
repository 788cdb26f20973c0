// Arrays whose elements are of no dtype of ours: strings, dates, records and the like.
//
// Such an array KEY is the uint8 member "KEY#bytes", whose last dimension is the bytes of one
// element. A note in the metadata has its type. The Python package keeps to this too.
#pragma once

#include <span>
#include <string_view>

#include "formats/numpy/value_type.h"
#include "formats/skip.h"
#include "formats/source.h"

namespace tensord::formats {

// The note is a JSON object from KEY to the "descr" as a .npy header spells it, such as '<U3' with
// its quotes.
inline constexpr const char* kArraysKey = "tensord.arrays";
inline constexpr std::string_view kBytesSuffix = "#bytes";

struct Array {
  std::string key;
  std::string descr;
  ValueType type;
};

struct FoundArrays {
  std::map<std::size_t, Array> by_tensor;
  bool tell_all = false;  // Whether note_arrays() would make the very same note of them.
};

// The tensors that are the bytes of an array. One that does not fit its note is just a tensor.
FoundArrays find_arrays(std::span<const NamedView> tensors, const Metadata& metadata);

// Adds a file's arrays, from key to "descr", to any note that came with it.
void note_arrays(Metadata arrays, Metadata& metadata);

void forget_skipped_arrays(Metadata& metadata, const Skip& skip);

}  // namespace tensord::formats
