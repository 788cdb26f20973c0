// HDF5 is a module that is loaded on first use, since libhdf5 brings some thirty libraries with it.
#pragma once

#include <memory>
#include <span>

#include "formats/source.h"

namespace tensord::formats {

// Groups become keys with slashes, hard links ties, and attributes metadata.
struct Hdf5Module {
  std::unique_ptr<Source> (*open)(const std::string& path);
  void (*write)(const std::string& path, std::span<const NamedView> tensors,
                const Metadata& metadata);
};

// The name of the module's one symbol, which is an Hdf5Module.
inline constexpr const char* kHdf5Symbol = "tensord_hdf5_module";

}  // namespace tensord::formats
