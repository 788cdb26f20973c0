// JSON as a stream of events. No tree is built, so a reader keeps only what it wants, and can
// refuse a text before the rest has been read.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace tensord::formats {

// Puts the next bytes of a text in the buffer, and returns how many: 0 at the end.
using TextReader = std::function<std::size_t(std::span<std::byte>)>;

// The text must outlive it.
TextReader reader_of_text(std::string_view text);

// A value, or the start or the end of one that holds others. Its views last for the call.
struct JsonEvent {
  enum class Type { kObject, kArray, kEnd, kString, kWhole, kNull, kOther };

  bool opens() const noexcept { return type == Type::kObject || type == Type::kArray; }

  Type type;
  int depth;             // How many objects and arrays are around it.
  std::string_view key;  // Empty in an array, and at an end.
  std::string_view text;
  std::uint64_t whole;  // A number with no sign and no fraction.
};

// Refuses what is not JSON, or nests too deep.
void read_json(const TextReader& read, const std::function<void(const JsonEvent&)>& on_event);

// The text, which must be UTF-8, in quotes and with escapes.
std::string json_string(std::string_view text);

}  // namespace tensord::formats
