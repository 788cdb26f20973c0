// Whatever header is accepted must keep every tensor inside the data.
#include <cstdlib>

#include "core/fail.h"
#include "formats/safetensors_header.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  constexpr std::uint64_t kDataBytes = 32;
  const auto text = tensord::formats::reader_of_text({reinterpret_cast<const char*>(data), size});
  const auto header = tensord::formats::parse_safetensors_header(text, kDataBytes);
  for (const auto& tensor : header.tensors) {
    if (tensor.file_offset + tensord::nbytes(tensor.layout) > kDataBytes) std::abort();
  }
  for (const auto& [key, value] : header.metadata) tensord::formats::parse_string_map(value);
  return 0;
} catch (const tensord::Error&) {
  return 0;
}
