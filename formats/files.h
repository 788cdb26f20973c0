// Telling formats apart, and opening or writing a file of any of them.
#pragma once

#include <memory>
#include <span>

#include "formats/atomic_file.h"
#include "formats/source.h"

namespace tensord::formats {

enum class Format { kSafetensors, kShardIndex, kNpy, kNpz, kHdf5, kPyTorch };

struct Located {
  std::string path;  // For a model's folder, the file in it to read.
  Format format;
};

// By content. A file of no known format counts as safetensors, which has no signature.
Located locate(const std::string& path);

// By the extension, in either case. Anything unknown is safetensors.
Format format_to_write(const std::string& path);

std::unique_ptr<Source> open_source(const Located& file);

// Returns the file uncommitted.
std::unique_ptr<AtomicFile> write_file(const std::string& path, std::span<const NamedView> tensors,
                                       const Metadata& metadata);

}  // namespace tensord::formats
