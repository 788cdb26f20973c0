#include <set>

#include "core/fail.h"
#include "formats/hdf5/library.h"

namespace tensord::formats::hdf5 {
namespace {

// HDF5 would read these as other keys.
void check_path(const std::string& key) {
  const std::string enclosed = "/" + key + "/";
  if (enclosed.find("//") != std::string::npos || enclosed.find("/./") != std::string::npos) {
    fail_invalid("HDF5 cannot hold a key with an empty or \".\" part between slashes");
  }
}

// Returns the offset in the file of the room for its elements.
std::uint64_t add_dataset(hid_t file, hid_t links, const NamedView& tensor) {
  const Id creation(H5Pcreate(H5P_DATASET_CREATE));
  checked(H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY));
  const Id dataset(H5Dcreate2(file, tensor.key.c_str(), type_of(tensor.view.dtype),
                              space_of(tensor.view.shape), links, creation, H5P_DEFAULT));
  const haddr_t offset = H5Dget_offset(dataset);
  if (offset == HADDR_UNDEF && numel(tensor.view.shape) > 0) fail_library();
  return offset;
}

void write_attribute(hid_t file, const std::string& key, const std::string& value) {
  if (key.empty() || (key + value).find('\0') != std::string::npos) {
    fail_invalid("HDF5 cannot hold metadata with an empty key or a NUL: ", quote(key));
  }
  const Id type = string_type();
  const char* const text = value.c_str();
  checked(H5Awrite(Id(H5Acreate2(file, key.c_str(), type, space_of({}), H5P_DEFAULT, H5P_DEFAULT)),
                   type, static_cast<const void*>(&text)));
}

}  // namespace

std::vector<std::uint64_t> lay_out(const std::string& path, std::span<const NamedView> tensors,
                                   const Metadata& metadata) {
  const File file(path, File::Mode::kCreate);
  std::vector<std::uint64_t> offsets;
  const Id links(H5Pcreate(H5P_LINK_CREATE));
  checked(H5Pset_char_encoding(links, H5T_CSET_UTF8));
  std::set<std::string> groups;
  for (const NamedView& tensor : tensors) {
    with_context(quote(tensor.key), [&] {
      const std::string& key = tensor.key;
      check_path(key);
      for (std::size_t slash = 0; (slash = key.find('/', slash + 1)) != std::string::npos;) {
        const auto [name, is_new] = groups.insert(key.substr(0, slash));
        if (is_new)
          const Id group(
              H5Gcreate2(file, name->c_str(), links, ordered(H5P_GROUP_CREATE), H5P_DEFAULT));
      }
      offsets.push_back(tensor.tied_to ? 0 : add_dataset(file, links, tensor));
      if (!tensor.tied_to) return;
      checked(H5Lcreate_hard(file, tensors[*tensor.tied_to].key.c_str(), file, key.c_str(), links,
                             H5P_DEFAULT));
    });
  }
  for (const auto& [key, value] : metadata) write_attribute(file, key, value);
  checked(H5Fflush(file, H5F_SCOPE_GLOBAL));  // Closing could not report a full disk.
  return offsets;
}

}  // namespace tensord::formats::hdf5
