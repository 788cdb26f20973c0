// HDF5's types, described in JSON so that a note can hold them:
//   "<f4"                                      a number, by NumPy's code
//   ["bits", number]                           a bitfield
//   ["enum", number, {name: value}]            h5py's bool is one, of FALSE and TRUE
//   ["string", size, character set, padding]   the size is 0 if it varies
//   ["opaque", size, tag]
//   ["record", size, [[name, offset, type]...]]   h5py's complex number is one, of r and i
//   ["array", type, shape]
//   ["list", type]                             of any length
//   ["reference"]                              to an object
#pragma once

#include <tensord/scalar.h>

#include <nlohmann/json.hpp>

#include "formats/hdf5/library.h"

namespace tensord::formats::hdf5 {

using Json = nlohmann::json;

enum class ByteOrder { kAsStored, kLittle };

// Throws Unsupported for a type that has no description. A number of an odd size or format is
// described as the next of NumPy's that holds it.
Json describe(hid_t type, ByteOrder order = ByteOrder::kAsStored);

// What follows a string in a type of a fixed size.
enum class Padding {
  kAsDescribed,
  kZeros,     // For memory: libhdf5 then clears whatever follows it in the file.
  kNoSpaces,  // For a file that gets such memory's bytes as they are.
};

// Throws Error or Json::exception for what describes no type.
Id make_type(const Json& type, Padding padding = Padding::kAsDescribed);

// Throws Unsupported unless a file has room for the type's description.
void check_storable(hid_t type);

// The rest take only what describe() has made.

// The first word, or "number".
std::string_view class_of(const Json& type);
std::size_t size_of(const Json& type);
bool is_variable_string(const Json& type);

// Enums and bitfields are their integers, and MATLAB's record of "real" and "imag" is complex.
std::optional<DType> dtype_of(const Json& type);

// As h5py's dtype is spelled in a .npy header. Throws Unsupported if it would hold objects.
std::string descr_for(const Json& type);

// As h5py would write it. The first refuses bfloat16 and float8. The second gives nothing unless
// the type would be loaded as the same array.
Json type_for(DType dtype);
std::optional<Json> type_for(std::string_view descr);

// The number at `data`, of a type that is a number with a dtype.
Scalar load_number(const Json& type, const std::byte* data);
void store_number(const Json& type, const Scalar& value, std::byte* data);

}  // namespace tensord::formats::hdf5
