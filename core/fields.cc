#include <tensord/field.h>

#include "core/text.h"

namespace tensord {

std::string to_string(const Field& field) {
  if (!field.has_numbers()) return field.kind == FieldKind::kText ? "str" : "bytes";
  std::string shape = format_shape(field.shape);
  if (field.kind == FieldKind::kVariable) shape.insert(1, field.shape.empty() ? "*" : "*, ");
  return str_cat(field.dtype, " ", shape);
}

}  // namespace tensord
