// Opening or writing a file of any format.
#pragma once

#include <memory>
#include <span>

#include "formats/atomic_file.h"
#include "formats/locate.h"
#include "formats/source.h"

namespace tensord::formats {

std::unique_ptr<Source> open_source(const Located& located);

// Returns the file uncommitted.
std::unique_ptr<AtomicFile> write_file(const std::string& path, Format format,
                                       std::span<const NamedView> tensors,
                                       const Metadata& metadata);

}  // namespace tensord::formats
