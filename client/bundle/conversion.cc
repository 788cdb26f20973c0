#include "client/bundle/conversion.h"

#include <algorithm>
#include <initializer_list>

#include "core/dtypes.h"

namespace tensord::internal {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_narrow_float(DType dtype) {
  return kind_of(dtype) == Kind::kReal && element_size(dtype) == 1;
}

// The key's last part, and what comes before it.
std::string_view name_in(std::string_view key) { return key.substr(key.find_last_of("./") + 1); }
std::string_view parent_of(std::string_view key) {
  return key.substr(0, key.size() - std::min(key.size(), name_in(key).size() + 1));
}

// The layer that a member belongs to: "fc" for "fc.scales", and for "fc.weight.absmax" too.
std::string_view module_of(std::string_view key) {
  key = parent_of(key);
  while (name_in(key) == "weight" || name_in(key) == "_data") key = parent_of(key);
  return key;
}

bool has_any(std::string_view name, Words words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return name.find(word) != std::string_view::npos; });
}

// Whether it is a scale, an offset or a table of values, if its layer has a quantized weight.
bool may_be_scale(std::string_view name) {
  return has_any(name, {"scale", "zero", "absmax", "quant_map", "SCB", "biases", "codebook"}) ||
         std::ranges::count(Words{"s", "suh", "svh", "_shift", "weight_offset"}, name) > 0;
}

// Whether it is one in any layer of a quantized model. A bare "scale" may be a norm's weight.
bool is_scale(std::string_view name) {
  return std::ranges::any_of(Words{"weight_scale", "input_scale", "output_scale", "q_scale",
                                   "k_scale", "v_scale", "kv_scale", "prob_scale"},
                             [&](std::string_view start) { return name.starts_with(start); });
}

}  // namespace

void Conversion::survey(std::string_view key, DType dtype) {
  if (!floats_) return;
  const std::string_view name = name_in(key);
  // An int64 is mostly a count or an index.
  const bool is_packed = kind_of(dtype) == Kind::kInteger &&
                         (dtype != DType::kInt64 || has_any(name, {"weight", "zero_point"}));
  // bitsandbytes can pack its 4-bit weights into any dtype.
  if (name == "absmax") packed_weights_.emplace(parent_of(key));
  if (is_packed || is_narrow_float(dtype) || name == "absmax")
    quantized_modules_.emplace(module_of(key));
}

DType Conversion::of(std::string_view key, DType dtype) const {
  if (!floats_ || kind_of(dtype) != Kind::kReal || is_narrow_float(dtype)) return dtype;
  if (quantized_modules_.empty()) return *floats_;
  const std::string_view name = name_in(key);
  const bool stays = is_scale(name) || packed_weights_.contains(key) ||
                     (may_be_scale(name) && quantized_modules_.contains(module_of(key)));
  return stays ? dtype : *floats_;
}

}  // namespace tensord::internal
