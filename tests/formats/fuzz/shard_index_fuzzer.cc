// Whatever index is accepted must stay inside its folder.
#include <cstdlib>

#include "core/fail.h"
#include "formats/safetensors_header.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  for (const auto& [key, file] : tensord::formats::parse_shard_index({data, data + size})) {
    if (file.starts_with('/') || ("/" + file + "/").find("/../") != std::string::npos) std::abort();
  }
  return 0;
} catch (const tensord::Error&) {
  return 0;
}
