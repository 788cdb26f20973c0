// The safetensors format: an 8-byte length, a JSON header of that length, then the data.
#pragma once

#include <tensord/pytorch_files.h>

#include <memory>
#include <span>

#include "formats/source.h"

namespace tensord::formats {

std::unique_ptr<Source> open_safetensors(std::span<const Shard> files);

void write_safetensors(int fd, std::span<const NamedView> tensors, const Metadata& metadata);

}  // namespace tensord::formats
