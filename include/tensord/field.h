#pragma once

#include <tensord/dtype.h>
#include <tensord/export.h>
#include <tensord/shape.h>

#include <string>
#include <utility>

namespace tensord {

// The numbers are stored in the catalog, and sent in the protocol.
enum class FieldKind { kFixed = 1, kVariable = 2, kText = 3, kBytes = 4 };

// What each row of a table has under one key.
struct Field {
  // An array of that shape.
  static Field fixed(std::string key, Shape shape, DType dtype) {
    return {std::move(key), FieldKind::kFixed, dtype, std::move(shape)};
  }
  // Any number of items of that shape, which by default are single numbers.
  static Field variable(std::string key, DType dtype, Shape item_shape = {}) {
    return {std::move(key), FieldKind::kVariable, dtype, std::move(item_shape)};
  }
  static Field text(std::string key) { return {std::move(key), FieldKind::kText}; }  // UTF-8.
  static Field bytes(std::string key) { return {std::move(key), FieldKind::kBytes}; }

  bool has_numbers() const noexcept {
    return kind == FieldKind::kFixed || kind == FieldKind::kVariable;
  }

  std::string key;
  FieldKind kind = FieldKind::kFixed;
  DType dtype = DType::kUInt8;
  Shape shape{};

  friend bool operator==(const Field&, const Field&) = default;
};

// What it holds, without its key: "float32 [384]", "int32 [*]", "str" or "bytes".
TENSORD_API std::string to_string(const Field& field);

}  // namespace tensord
