// Latin-1 has a character for every byte, so any bytes can pass through it as text.
#pragma once

#include <string>
#include <string_view>

namespace tensord::formats {

inline std::string utf8_from_latin1(std::string_view bytes) {
  std::string text;
  for (const char c : bytes) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >= 0x80) text += static_cast<char>(0xC0 | byte >> 6);
    text += static_cast<char>(byte >= 0x80 ? byte & 0xBF : byte);
  }
  return text;
}

// Garbles what Latin-1 lacks.
inline std::string latin1_from_utf8(std::string_view text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<unsigned char>(text[i]);
    const bool is_pair = lead >= 0x80 && i + 1 < text.size();
    bytes += static_cast<char>(is_pair ? lead << 6 | (text[++i] & 0x3F) : lead);
  }
  return bytes;
}

}  // namespace tensord::formats
