// The JSON of the safetensors format: a file's header, and the index of a sharded checkpoint.
#pragma once

#include <span>
#include <string_view>

#include "formats/source.h"

namespace tensord::formats {

inline constexpr std::uint64_t kMaxJsonBytes = 100'000'000;  // The format's own limit.

// The metadata under which we record ties, as a JSON object from key to key. The format has none,
// so a tied tensor is also written out in full for other readers.
inline constexpr const char* kTiesKey = "tensord.ties";

struct HeaderEntry {
  std::string key;
  Layout layout;
  std::uint64_t file_offset = 0;  // From the start of the data.
};

struct Header {
  std::vector<HeaderEntry> tensors;  // In the header's order.
  Metadata metadata;
};

// Refuses one whose tensors do not account for the data exactly, each byte once.
Header parse_safetensors_header(const std::string& text, std::uint64_t data_bytes);

// Padded to a multiple of 8 bytes. `offsets` says where each tensor's data starts.
std::string format_safetensors_header(std::span<const NamedView> tensors,
                                      std::span<const std::uint64_t> offsets, Metadata metadata);

// From each key to the file that has it, which is in or below the index's folder.
Metadata parse_shard_index(const std::string& text);

// Nothing unless it is a JSON object of strings.
std::optional<Metadata> parse_string_map(std::string_view text);
std::string format_string_map(const Metadata& map);

}  // namespace tensord::formats
