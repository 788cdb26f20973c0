// The rules for names, and for the keys of a bundle's members.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace tensord {

inline constexpr std::size_t kMaxNameBytes = 255;
inline constexpr std::size_t kMaxKeyBytes = 1024;
inline constexpr std::size_t kMaxNamesInCall = 100'000;  // Other calls wait for all of them.

// 1 to 255 bytes of UTF-8 without control characters or ':'.
void check_name(std::string_view name);

// Up to 1024 bytes of UTF-8 without control characters.
void check_key(std::string_view key);

void check_name_count(std::size_t count);

// FNV-1a. Releases must agree on it: it finds the stored tensors again after an upgrade.
std::uint64_t stable_hash(std::string_view text);

// "NAME" or "NAME:KEY". Refers to the text that it was parsed from.
struct Address {
  std::string_view name;
  std::optional<std::string_view> key;
};

Address parse_address(std::string_view text);

}  // namespace tensord
