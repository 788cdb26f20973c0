// The JSON of the safetensors format: a file's header, and the index of a sharded checkpoint.
#pragma once

#include <tensord/pytorch_files.h>

#include <span>
#include <string_view>

#include "formats/json_events.h"
#include "formats/source.h"

namespace tensord::formats {

inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct HeaderEntry {
  std::string key;
  Layout layout;
  std::uint64_t file_offset = 0;  // From the start of the data.
  std::string refusal{};          // Why it cannot be kept. Its layout is then that of its bytes.
};

struct Header {
  std::vector<HeaderEntry> tensors;  // In the header's order.
  Metadata metadata;
};

// Refuses one whose tensors do not account for the data exactly, each byte once.
Header parse_safetensors_header(const TextReader& read, std::uint64_t data_bytes);

// Padded to a multiple of 8 bytes. `offsets` says where each tensor's data starts.
std::string format_safetensors_header(std::span<const NamedView> tensors,
                                      std::span<const std::uint64_t> offsets,
                                      const Metadata& metadata);

// At least one, in the order of their paths, which start from the index's folder.
std::vector<Shard> parse_shard_index(const TextReader& read);

// Refuses a path, which a file has named, that leads out of that file's folder.
void check_stays_in_folder(const std::string& path);

// Nothing unless it is a JSON object of strings.
std::optional<Metadata> parse_string_map(std::string_view text);
std::string format_string_map(const Metadata& map);

// The map in the metadata under that key. Empty if there is none, or it is some other text.
Metadata noted_map(const Metadata& metadata, const char* key);

}  // namespace tensord::formats
