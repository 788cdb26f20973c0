#include "formats/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/contents.h"
#include "core/dtypes.h"
#include "core/fail.h"
#include "core/file.h"
#include "formats/tensor_io.h"

namespace tensord::formats {
namespace {

using Json = nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr std::string_view kMetadataKey = "__metadata__";

// In the order of DType. The format has no complex128.
constexpr std::array<std::string_view, kDTypeCount - 1> kDTypeNames = {
    "BOOL", "U8",  "U16",  "U32", "U64", "I8",      "I16",     "I32",
    "I64",  "F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2", "C64"};

DType parse_format_dtype(const std::string& name) {
  const auto* const found = std::find(kDTypeNames.begin(), kDTypeNames.end(), name);
  if (found == kDTypeNames.end())
    fail(ErrorCode::kUnsupported, "tensord has no dtype ", quote(name));
  return static_cast<DType>(found - kDTypeNames.begin() + 1);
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

StoredTensor parse_tensor(const std::string& key, const Json& entry) {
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
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(),
                                         [](const Json& value) { return value.is_string(); })) {
    fail_invalid("its ", kMetadataKey, " must map strings to strings");
  }
  return entry.get<Metadata>();
}

// Each top-level entry is converted and dropped as soon as it has been read. That keeps their order
// and any repeated key, and never holds a tree of the whole header.
FileIndex parse_header(const std::string& text) {
  constexpr int kMaxDepth = 8;
  FileIndex index;
  std::string key;
  const auto on_event = [&](int depth, Json::parse_event_t event, Json& value) {
    using Event = Json::parse_event_t;
    if (depth > kMaxDepth) fail_invalid("its header nests more than ", kMaxDepth, " deep");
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
  try {
    [[maybe_unused]] const Json emptied = Json::parse(text, on_event);
  } catch (const Json::parse_error& error) {
    fail_invalid("its header is not valid JSON, at byte ", error.byte);
  } catch (const Json::out_of_range&) {
    fail_invalid("its header has a number that is out of range");
  }
  return index;
}

void check_coverage(const std::vector<StoredTensor>& tensors, std::uint64_t data_bytes) {
  std::vector<const StoredTensor*> order;
  order.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors) order.push_back(&tensor);
  std::sort(order.begin(), order.end(), [](const StoredTensor* a, const StoredTensor* b) {
    return std::pair(a->file_offset, nbytes(a->layout)) <
           std::pair(b->file_offset, nbytes(b->layout));
  });
  std::uint64_t covered = 0;
  for (const StoredTensor* tensor : order) {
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

FileIndex read_safetensors_index(int fd) {
  const auto file_bytes = static_cast<std::uint64_t>(stat_file(fd).st_size);
  std::uint64_t header_bytes = 0;
  if (read_at(fd, writable_bytes_of(header_bytes), 0) != sizeof header_bytes) {
    fail_invalid("it is truncated: ", file_bytes, " bytes are too few for a safetensors file");
  }
  if (header_bytes > kMaxHeaderBytes) {
    fail_invalid("it is not a safetensors file: its header would have ", header_bytes,
                 " bytes, and the limit is ", kMaxHeaderBytes);
  }
  const std::uint64_t data_start = sizeof header_bytes + header_bytes;
  if (data_start > file_bytes) {
    fail_invalid("it is truncated: the header ends at byte ", data_start, " but the file has ",
                 file_bytes);
  }
  std::string text(header_bytes, ' ');
  read_at(fd, std::as_writable_bytes(std::span(text)), sizeof header_bytes);
  FileIndex index = parse_header(text);
  check_coverage(index.tensors, file_bytes - data_start);
  for (StoredTensor& tensor : index.tensors) tensor.file_offset += data_start;
  return index;
}

void write_safetensors(int fd, std::span<const NamedView> tensors, const Metadata& metadata) {
  // The format allows no padding, so the widest elements go first to keep every tensor aligned.
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return element_size(tensors[a].view.dtype) > element_size(tensors[b].view.dtype);
  });
  std::vector<std::array<std::uint64_t, 2>> ranges(tensors.size());
  for (std::uint64_t end = 0; const std::size_t i : order) {
    const ops::View& view = tensors[i].view;
    ranges[i] = {end,
                 end + static_cast<std::uint64_t>(numel(view.shape)) * element_size(view.dtype)};
    end = ranges[i][1];
  }

  std::string header = "{";
  const auto append = [&header](std::string_view key, const Json& value) {
    header += str_cat(header.size() > 1 ? "," : "", Json(key).dump(), ":", value.dump());
  };
  if (!metadata.empty()) append(kMetadataKey, metadata);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [key, view] = tensors[i];
    if (view.dtype == DType::kComplex128) {
      fail(ErrorCode::kUnsupported, quote(key), " is complex128, which safetensors cannot hold");
    }
    if (key == kMetadataKey) fail_invalid("safetensors reserves the key ", kMetadataKey);
    append(key, {{"dtype", kDTypeNames[static_cast<std::size_t>(view.dtype) - 1]},
                 {"shape", Shape(view.shape.begin(), view.shape.end())},
                 {"data_offsets", ranges[i]}});
  }
  header += '}';
  const std::uint64_t header_bytes = round_up(header.size(), 8);
  if (header_bytes > kMaxHeaderBytes) {
    fail_invalid("the header would have ", header_bytes, " bytes; the limit is ", kMaxHeaderBytes);
  }
  header.resize(header_bytes, ' ');
  write_at(fd, bytes_of(header_bytes), 0);
  write_at(fd, std::as_bytes(std::span(header)), sizeof header_bytes);
  for (const std::size_t i : order) {
    write_row_major(fd, sizeof header_bytes + header_bytes + ranges[i][0], tensors[i].view);
  }
}

}  // namespace tensord::formats
