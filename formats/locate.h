// Which files a path stands for, and their format.
#pragma once

#include <tensord/pytorch_files.h>

namespace tensord::formats {

enum class Format { kSafetensors, kNpy, kNpz, kHdf5, kPyTorch, kArrow, kParquet };

// These are the formats of tables. They are left to pyarrow.
constexpr bool holds_a_table(Format format) {
  return format == Format::kArrow || format == Format::kParquet;
}

struct Located {
  Format format;
  std::vector<Shard> files;  // Exactly one, unless an index names them.
};

// Takes a file, an index of shards or a model's folder. The content decides the format.
Located locate(const std::string& path);

// As in SaveOptions.
std::string_view name_of(Format format);

// The one that is named, as in SaveOptions. Else by the path's ending, in either case. That of a
// format which we do not have is refused, and one that names no format is safetensors.
Format format_to_write(const std::string& path, std::string_view named);

}  // namespace tensord::formats
