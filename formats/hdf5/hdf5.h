// The HDF5 format. Groups become keys with slashes, links ties, and attributes metadata. notes.h
// says what becomes of the rest.
#pragma once

#include <memory>
#include <span>

#include "formats/skip.h"
#include "formats/source.h"
#include "os/atomic_file.h"

namespace tensord::formats {

std::unique_ptr<Source> open_hdf5(const std::string& path, const Skip& skip);

// `has_partial_ties` is as in NotedTies.
void write_hdf5(const AtomicFile& file, std::span<const NamedView> tensors, Metadata metadata,
                bool has_partial_ties);

}  // namespace tensord::formats
