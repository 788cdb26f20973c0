// An attribute as the text that a bundle's metadata has, and the form that makes it an attribute
// again.
//
// One string is itself, and one number is as to_string() writes it. Anything else is JSON, where
// dimensions and records are lists, a reference is a path, and a number that is not finite is a
// string.
#pragma once

#include <unordered_map>

#include "formats/hdf5/types.h"

namespace tensord::formats::hdf5 {

struct Attribute {
  std::string text;
  // [type, shape, is Latin-1]. The shape is null if it has no value at all. Strings that are not
  // UTF-8 are read as Latin-1.
  Json form;
};

// One string of UTF-8, as h5py writes a str.
Json plain_form();

// Paths from the root, such as "/a/b", by the address that a reference holds.
using PathsByAddress = std::unordered_map<haddr_t, std::string>;

// A reference to an object that `paths` lacks becomes null. Throws Unsupported.
Attribute read_attribute(hid_t object, const std::string& name, const PathsByAddress& paths);

// The form is from a note, or null. Writes the plain form unless the text would be read back from
// that one as it is. False if neither can hold it, or the name. Does nothing if the object has it
// already, by way of another link.
bool write_attribute(hid_t object, const std::string& name, const std::string& text,
                     const Json* form);

}  // namespace tensord::formats::hdf5
