#include "formats/safetensors_header.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/contents.h"
#include "core/dtypes.h"
#include "core/fail.h"

namespace tensord::formats {
namespace {

using Json = nlohmann::json;

constexpr int kMaxDepth = 8;
constexpr std::string_view kMetadataKey = "__metadata__";

// With a limit on nesting, and our errors. `on_event` sees what Json::parse's callback would.
Json parse_json(std::string_view text, const Json::parser_callback_t& on_event = nullptr) {
  try {
    return Json::parse(text, [&](int depth, Json::parse_event_t event, Json& value) {
      if (depth > kMaxDepth) fail_invalid("its JSON nests more than ", kMaxDepth, " deep");
      return !on_event || on_event(depth, event, value);
    });
  } catch (const Json::parse_error& error) {
    fail_invalid("it is not valid JSON, at byte ", error.byte);
  } catch (const Json::out_of_range&) {
    fail_invalid("its JSON has a number that is out of range");
  }
}

bool is_string_map(const Json& value) {
  return value.is_object() &&
         std::all_of(value.begin(), value.end(), [](const Json& item) { return item.is_string(); });
}

DType parse_format_dtype(const std::string& name) {
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::safetensors, name);
  if (!dtype) fail(ErrorCode::kUnsupported, "tensord has no dtype ", quote(name));
  return *dtype;
}

Shape parse_sizes(const Json& entry, const char* field) {
  const auto is_size = [](const Json& size) {
    return size.is_number_unsigned() && size.get<std::uint64_t>() <= kMaxBytes;
  };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    fail_invalid("its ", field, " must be a list of whole numbers from 0 to 2^60");
  }
  return list->get<Shape>();
}

HeaderEntry parse_tensor(const std::string& key, const Json& entry) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) fail_invalid("it has no dtype");
  Layout layout = contiguous_layout(parse_sizes(entry, "shape"), parse_format_dtype(*dtype));
  const Shape range = parse_sizes(entry, "data_offsets");
  if (range.size() != 2 || range[1] - range[0] != static_cast<std::int64_t>(nbytes(layout))) {
    fail_invalid("the shape ", layout.shape, " of ", layout.dtype, " takes ", nbytes(layout),
                 " bytes but its data_offsets are ", range);
  }
  return {key, std::move(layout), static_cast<std::uint64_t>(range[0])};
}

Metadata parse_metadata(const Json& entry) {
  if (entry.is_null()) return {};
  if (!is_string_map(entry)) {
    fail_invalid("its ", kMetadataKey, " must map strings to strings");
  }
  return entry.get<Metadata>();
}

// Each top-level entry is converted and dropped as soon as it has been read. That keeps their order
// and any repeated key, and never holds a tree of the whole header.
Header parse_header(const std::string& text) {
  Header index;
  std::string key;
  const auto on_event = [&](int depth, Json::parse_event_t event, Json& value) {
    using Event = Json::parse_event_t;
    if (depth == 0 && event != Event::object_start && event != Event::object_end) {
      fail_invalid("its header is not a JSON object");
    }
    if (depth != 1 || event == Event::object_start || event == Event::array_start) return true;
    if (event == Event::key) {
      key = value;
      return true;
    }
    if (key == kMetadataKey) {
      index.metadata = parse_metadata(value);
    } else if (index.tensors.size() == kMaxMembers) {
      fail_invalid("it has more than ", kMaxMembers, " tensors");
    } else {
      index.tensors.push_back(with_context([&] { return "tensor " + quote(key); },
                                           [&] { return parse_tensor(key, value); }));
    }
    value = nullptr;
    return true;
  };
  parse_json(text, on_event);
  return index;
}

void check_coverage(const std::vector<HeaderEntry>& tensors, std::uint64_t data_bytes) {
  std::vector<const HeaderEntry*> order;
  order.reserve(tensors.size());
  for (const HeaderEntry& tensor : tensors) order.push_back(&tensor);
  std::sort(order.begin(), order.end(), [](const HeaderEntry* a, const HeaderEntry* b) {
    return std::pair(a->file_offset, nbytes(a->layout)) <
           std::pair(b->file_offset, nbytes(b->layout));
  });
  std::uint64_t covered = 0;
  for (const HeaderEntry* tensor : order) {
    if (tensor->file_offset != covered) {
      fail_invalid("tensor ", quote(tensor->key), " starts at byte ", tensor->file_offset,
                   " of the data but the one before it ends at ", covered);
    }
    covered += nbytes(tensor->layout);
  }
  if (covered != data_bytes) {
    fail_invalid(covered > data_bytes ? "it is truncated: " : "it has trailing bytes: ",
                 "the header describes ", covered, " bytes of data but there are ", data_bytes);
  }
}

}  // namespace

Header parse_safetensors_header(const std::string& text, std::uint64_t data_bytes) {
  Header header = parse_header(text);
  check_coverage(header.tensors, data_bytes);
  return header;
}

std::string format_safetensors_header(std::span<const NamedView> tensors,
                                      std::span<const std::uint64_t> offsets, Metadata metadata) {
  Metadata ties;
  for (const NamedView& tensor : tensors) {
    if (tensor.tied_to) ties[tensor.key] = tensors[*tensor.tied_to].key;
  }
  if (!ties.empty()) metadata[kTiesKey] = format_string_map(ties);
  std::string header = "{";
  const auto append = [&header](std::string_view key, const Json& value) {
    header += str_cat(header.size() > 1 ? "," : "", Json(key).dump(), ":", value.dump());
  };
  if (!metadata.empty()) append(kMetadataKey, metadata);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [key, view, tied_to] = tensors[i];
    const std::string_view dtype = info_of(view.dtype).safetensors;
    if (dtype.empty()) {
      fail(ErrorCode::kUnsupported, quote(key), " is ", view.dtype,
           ", which safetensors cannot hold");
    }
    if (key == kMetadataKey) fail_invalid("safetensors reserves the key ", kMetadataKey);
    append(key, {{"dtype", dtype},
                 {"shape", Shape(view.shape.begin(), view.shape.end())},
                 {"data_offsets",
                  {offsets[i], offsets[i] + static_cast<std::uint64_t>(numel(view.shape)) *
                                                element_size(view.dtype)}}});
  }
  header += '}';
  if (header.size() > kMaxJsonBytes) {
    fail_invalid("the header would have ", header.size(), " bytes; the limit is ", kMaxJsonBytes);
  }
  header.resize(round_up(header.size(), 8), ' ');
  return header;
}

Metadata parse_shard_index(const std::string& text) {
  const Json index = parse_json(text);
  const auto map = index.find("weight_map");
  if (map == index.end() || !is_string_map(*map)) {
    fail_invalid(
        "it is JSON, but has no weight_map from keys to files as a checkpoint's index does");
  }
  if (map->size() > kMaxMembers) fail_invalid("it has more than ", kMaxMembers, " tensors");
  auto files = map->get<Metadata>();
  for (const auto& [key, file] : files) {
    const std::filesystem::path path(file);
    if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end()) {
      fail_invalid("the shard ", quote(file), " is outside the index's folder");
    }
  }
  return files;
}

std::optional<Metadata> parse_string_map(std::string_view text) {
  try {
    const Json map = parse_json(text);
    if (is_string_map(map)) return map.get<Metadata>();
  } catch (const Error&) {  // Then it is some other text.
  }
  return std::nullopt;
}

std::string format_string_map(const Metadata& map) { return Json(map).dump(); }

}  // namespace tensord::formats
