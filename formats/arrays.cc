#include "formats/arrays.h"

#include <unordered_set>

#include "core/fail.h"
#include "formats/safetensors_header.h"

namespace tensord::formats {

FoundArrays find_arrays(std::span<const NamedView> tensors, const Metadata& metadata) {
  const Metadata noted = noted_map(metadata, kArraysKey);
  FoundArrays found;
  if (noted.empty()) return found;
  std::unordered_set<std::string_view> keys;
  for (const NamedView& tensor : tensors) keys.insert(tensor.key);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [member, view, tied_to] = tensors[i];
    if (!member.ends_with(kBytesSuffix) || view.dtype != DType::kUInt8 || view.shape.empty())
      continue;
    const auto entry = noted.find(member.substr(0, member.size() - kBytesSuffix.size()));
    if (entry == noted.end() || keys.contains(entry->first)) continue;
    std::optional<ValueType> type = parse_descr(entry->second);
    if (type && !type->dtype && !type->has_objects && type->size == view.shape.back())
      found.by_tensor[i] = {entry->first, entry->second, std::move(*type)};
  }
  found.tell_all =
      found.by_tensor.size() == noted.size() && format_string_map(noted) == metadata.at(kArraysKey);
  return found;
}

void note_arrays(Metadata arrays, Metadata& metadata) {
  const Metadata noted = noted_map(metadata, kArraysKey);
  arrays.insert(noted.begin(), noted.end());
  if (arrays != noted) metadata[kArraysKey] = format_string_map(arrays);
}

void forget_skipped_arrays(Metadata& metadata, const Skip& skip) {
  Metadata noted = noted_map(metadata, kArraysKey);
  const auto is_skipped = [&](const auto& entry) {
    return skip.covers(str_cat(entry.first, kBytesSuffix));
  };
  if (std::erase_if(noted, is_skipped) == 0) return;
  metadata[kArraysKey] = format_string_map(noted);
  if (noted.empty()) metadata.erase(kArraysKey);
}

}  // namespace tensord::formats
