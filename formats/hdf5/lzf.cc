// LZF data is a series of runs. A control byte below 32 is followed by that many literal bytes and
// one more. Any other repeats earlier output: its top three bits are the length less two, to which
// the next byte is added if they are all set, and its other bits and one more byte are the distance
// back, less one.
#include <cstring>

#include "formats/hdf5/library.h"

namespace tensord::formats::hdf5 {
namespace {

constexpr H5Z_filter_t kLzfFilter = 32000;

// Returns the size of the output, or 0 if the input is malformed. Writes it, unless `out` is null.
std::size_t decode_lzf(std::span<const std::uint8_t> in, std::uint8_t* out) noexcept {
  std::size_t size = 0;
  for (std::size_t at = 0; at < in.size();) {
    const std::size_t control = in[at++];
    if (control < 32) {
      const std::size_t length = control + 1;
      if (length > in.size() - at) return 0;
      if (out != nullptr) std::memcpy(out + size, &in[at], length);
      at += length;
      size += length;
      continue;
    }
    const bool is_long = control >> 5 == 7;
    if (in.size() - at < (is_long ? 2U : 1U)) return 0;
    const std::size_t length = (control >> 5) + 2 + (is_long ? in[at++] : 0);
    const std::size_t distance = ((control & 31) << 8 | in[at++]) + 1;
    if (distance > size) return 0;
    for (std::size_t i = size; out != nullptr && i < size + length; ++i) out[i] = out[i - distance];
    size += length;
  }
  return size;
}

// As an H5Z_func_t. h5py's third parameter is the size of a chunk.
std::size_t filter_lzf(unsigned flags, std::size_t parameter_count, const unsigned* parameters,
                       std::size_t bytes, std::size_t* capacity, void** buffer) noexcept {
  const std::span in(static_cast<const std::uint8_t*>(*buffer), bytes);
  const std::size_t size = (flags & H5Z_FLAG_REVERSE) != 0 ? decode_lzf(in, nullptr) : 0;
  // libhdf5 would read a whole chunk even from a shorter buffer.
  const std::size_t room = std::max<std::size_t>(size, parameter_count > 2 ? parameters[2] : 0);
  void* const out = size > 0 ? H5allocate_memory(room, room > size) : nullptr;
  if (out == nullptr) return 0;
  decode_lzf(in, static_cast<std::uint8_t*>(out));
  H5free_memory(std::exchange(*buffer, out));
  *capacity = room;
  return size;
}

}  // namespace

void register_lzf() {
  // An h5py that shares our libhdf5 has registered its own, which can also compress.
  if (H5Zfilter_avail(kLzfFilter) > 0) return;
  const H5Z_class2_t filter{H5Z_CLASS_T_VERS, kLzfFilter, 0,         1, "lzf",
                            nullptr,          nullptr,    filter_lzf};
  checked(H5Zregister(&filter));
}

}  // namespace tensord::formats::hdf5
