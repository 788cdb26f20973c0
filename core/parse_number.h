#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace tensord {

// Nothing unless the whole of `text` is a decimal number within T's range.
template <typename T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace tensord
