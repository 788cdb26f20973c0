#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/layout.h"

namespace tensord::formats {

// The type of a NumPy array's elements, or of a field of them.
struct ValueType {
  std::string code{};               // Such as "<f4" or "|S3". Empty for a record.
  std::optional<DType> dtype{};     // If the code is of one of ours.
  std::vector<ValueType> fields{};  // One after the other. Padding is a field without a name.
  std::string name{};               // Of a field, with any escapes as they were spelled.
  Shape shape{};                    // Of a field that is an array.
  std::int64_t size = 0;            // In bytes, of all of that shape.
  bool has_objects = false;
};

// Nothing unless all of the text is a "descr" as a .npy header spells it.
std::optional<ValueType> parse_descr(std::string_view text);

}  // namespace tensord::formats
