// Which of a folder's files hold its model.
#pragma once

#include <tensord/pytorch_files.h>

#include <string>
#include <vector>

namespace tensord::formats {

// The file or the index that transformers or diffusers would load, or else the only weights there
// are. Where several could be meant, it refuses and names them.
std::string checkpoint_in(const std::string& folder);

// The files that an index names, which may not exist. A link's target does not count for where they
// are, since Hugging Face's cache links every file to another folder.
std::vector<Shard> shards_named_by(const std::string& index);

// Files' names are compared in lower case, since they may have been on Windows or a FAT disk.
std::string lower_case(std::string name);

}  // namespace tensord::formats
