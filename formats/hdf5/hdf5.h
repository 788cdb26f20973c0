// The HDF5 format. Groups become keys with slashes, hard links ties, and attributes metadata.
#pragma once

#include <memory>
#include <span>

#include "formats/atomic_file.h"
#include "formats/source.h"

namespace tensord::formats {

std::unique_ptr<Source> open_hdf5(const std::string& path);

// The file is one that is written by its path.
void write_hdf5(const AtomicFile& file, std::span<const NamedView> tensors,
                const Metadata& metadata);

}  // namespace tensord::formats
