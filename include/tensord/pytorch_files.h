// What load() and save() offer to code that handles PyTorch's checkpoints. Those are pickles, which
// this library leaves to the Python package.
#pragma once

#include <tensord/export.h>

#include <functional>
#include <string>
#include <vector>

namespace tensord {

// One file of a checkpoint.
struct Shard {
  std::string path;
  std::vector<std::string> keys{};  // Those that an index puts in it. None without an index.
};

// It is also so for Arrow and Parquet.
TENSORD_API bool needs_python_to_save(const std::string& path, const std::string& format = "");

// Has `write` fill a new file through its descriptor, then replaces `path` with it as save() does.
// If `write` throws, nothing changes.
TENSORD_API void replace_file(const std::string& path, const std::function<void(int)>& write);

}  // namespace tensord
