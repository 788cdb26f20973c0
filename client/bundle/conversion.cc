#include "client/bundle/conversion.h"

#include <algorithm>
#include <initializer_list>

#include "core/dtypes.h"

namespace tensord::internal {
namespace {

bool is_narrow_float(DType dtype) {
  return kind_of(dtype) == Kind::kReal && element_size(dtype) == 1;
}

// Whether the key's last part has one of the words in it.
bool is_named(std::string_view key, std::initializer_list<std::string_view> words) {
  const std::string_view name = key.substr(key.find_last_of("./") + 1);
  return std::ranges::any_of(
      words, [&](std::string_view word) { return name.find(word) != std::string_view::npos; });
}

}  // namespace

void Conversion::survey(std::string_view key, DType dtype) {
  if (!floats_ || is_quantized_) return;
  is_quantized_ =
      is_narrow_float(dtype) ||
      (kind_of(dtype) == Kind::kInteger && is_named(key, {"weight", "blocks", "#values", "_data"}));
}

DType Conversion::of(std::string_view key, DType dtype) const {
  if (!floats_ || kind_of(dtype) != Kind::kReal || is_narrow_float(dtype)) return dtype;
  const bool is_scale =
      is_quantized_ && is_named(key, {"scale", "zero", "absmax", "quant_map", "SCB"});
  return is_scale ? dtype : *floats_;
}

}  // namespace tensord::internal
