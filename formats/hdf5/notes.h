// Two JSON objects carry what a file has and a bundle lacks, and the other way round. Each has only
// what differs from the plain case, and is absent if that is nothing. Either may be stale or
// hostile: an entry that does not fit what it is about is ignored.
#pragma once

#include <string_view>

namespace tensord::formats::hdf5 {

// In a bundle's metadata, from a load to the next save as HDF5:
//   attributes  [[form, [key...]]...]    those that are not one string; forms as in attributes.h
//   names       {key: offset}            where an attribute's name starts, if not at name_start()
//   datasets    [[type, [key...]]...]    enums, bitfields and the like; types as in types.h
//   aliases     {path: target}           members that are soft links
//   links       {path: [target, soft]}   links that lead nowhere, or back to a group above them
//   groups      [path...]                those without a member
//   types       {path: type}             named types
inline constexpr const char* kFileNote = "tensord.hdf5";

// An attribute of a file's root, from a save to the next load:
//   keys        {path: key}              members whose keys are no paths
//   order       [path...]                of the members, if their groups would change it
//   metadata    {key: value}             what no attribute can hold
inline constexpr const char* kBundleNote = "tensord.bundle";

inline constexpr int kMaxGroupDepth = 64;

// An attribute's key is PATH@NAME, or NAME at the root, and both parts may have an '@' themselves.
// Returns where NAME starts if the path is the shortest that is among `objects`.
template <typename Paths>
std::size_t name_start(std::string_view key, const Paths& objects) {
  for (std::size_t at = 0; (at = key.find('@', at + 1)) != std::string_view::npos;) {
    if (at + 1 < key.size() && objects.contains(key.substr(0, at))) return at + 1;
  }
  return 0;
}

}  // namespace tensord::formats::hdf5
