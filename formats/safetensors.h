// The safetensors format: an 8-byte length, a JSON header of that length, then the data.
#pragma once

#include <memory>
#include <span>

#include "formats/source.h"

namespace tensord::formats {

std::unique_ptr<Source> open_safetensors(const std::string& path);

// All the files that a "*.safetensors.index.json" names.
std::unique_ptr<Source> open_shards(const std::string& index_path);

void write_safetensors(int fd, std::span<const NamedView> tensors, const Metadata& metadata);

}  // namespace tensord::formats
