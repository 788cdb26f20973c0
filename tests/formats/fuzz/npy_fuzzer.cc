// Whatever header is accepted must be one that we can write, and read back the same.
#include <cstdlib>

#include "core/fail.h"
#include "formats/numpy/npy_header.h"

namespace {

tensord::formats::NpyHeader parse(std::string_view bytes) {
  return tensord::formats::read_npy_header([&bytes](std::span<std::byte> into) {
    if (into.size() > bytes.size()) tensord::fail_invalid("truncated");
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(into.data()), into.size()));
  });
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tensord::formats::NpyHeader header;
  try {
    header = parse({reinterpret_cast<const char*>(data), size});
  } catch (const tensord::Error&) {
    return 0;
  }
  if (!header.encoding) return 0;
  const auto again =
      parse(tensord::formats::format_npy_header(header.encoding->dtype, header.shape));
  if (again.shape != header.shape || again.encoding.value().dtype != header.encoding->dtype)
    std::abort();
  return 0;
}
