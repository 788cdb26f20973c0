// Opening or writing a file of any format.
#pragma once

#include <memory>
#include <span>

#include "formats/locate.h"
#include "formats/skip.h"
#include "formats/source.h"
#include "formats/ties.h"
#include "os/atomic_file.h"

namespace tensord::formats {

// The file without what is skipped. Throws Unsupported if any of the rest cannot be kept.
std::unique_ptr<Source> open_source(const Located& located, const Skip& skip);

// Returns the file uncommitted.
std::unique_ptr<AtomicFile> write_file(const std::string& path, Format format,
                                       std::span<const SavedMember> members, Metadata metadata);

}  // namespace tensord::formats
