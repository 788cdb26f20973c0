// Whatever header is accepted must be one that we can write, and read back the same.
#include <cstdlib>

#include "core/fail.h"
#include "formats/numpy/npy_header.h"

namespace {

std::optional<tensord::formats::NpyHeader> parse(std::string_view bytes) {
  return tensord::formats::read_npy_header([&bytes](std::span<std::byte> into) {
    if (into.size() > bytes.size()) tensord::fail_invalid("truncated");
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(into.data()), into.size()));
  });
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  tensord::formats::parse_descr(text);  // A note may hold any text.
  std::optional<tensord::formats::NpyHeader> header;
  try {
    header = parse(text);
  } catch (const tensord::Error&) {
    return 0;
  }
  if (!header) return 0;
  const auto again = parse(tensord::formats::format_npy_header(header->descr, header->shape));
  const auto type = tensord::formats::parse_descr(header->descr);
  if (!again || again->shape != header->shape || again->descr != header->descr || !type ||
      type->size != header->type.size)
    std::abort();
  return 0;
}
