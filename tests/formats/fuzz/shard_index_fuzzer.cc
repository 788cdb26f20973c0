// Whatever index is accepted must stay inside its folder.
#include <cstdlib>
#include <filesystem>

#include "core/fail.h"
#include "formats/safetensors_header.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  const auto text = tensord::formats::reader_of_text({reinterpret_cast<const char*>(data), size});
  for (const tensord::Shard& shard : tensord::formats::parse_shard_index(text)) {
    const std::filesystem::path path =
        (std::filesystem::path("in") / shard.path).lexically_normal();
    if (*path.begin() != "in" || shard.keys.empty()) std::abort();
  }
  return 0;
} catch (const tensord::Error&) {
  return 0;
}
