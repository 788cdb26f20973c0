// The safetensors format: an 8-byte length, a JSON header of that length, then the data.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/layout.h"
#include "ops/view.h"

namespace tensord::formats {

using Metadata = std::map<std::string, std::string>;

// A row-major tensor in a file.
struct StoredTensor {
  std::string key;
  Layout layout;
  std::uint64_t file_offset = 0;
};

struct FileIndex {
  std::vector<StoredTensor> tensors;  // In the header's order.
  Metadata metadata;
};

// Refuses a file unless its tensors account for its data exactly, each byte once.
FileIndex read_safetensors_index(int fd);

struct NamedView {
  std::string key;
  ops::View view;
};

void write_safetensors(int fd, std::span<const NamedView> tensors, const Metadata& metadata);

}  // namespace tensord::formats
