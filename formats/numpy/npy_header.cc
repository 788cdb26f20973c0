#include "formats/numpy/npy_header.h"

#include <algorithm>
#include <charconv>

#include "core/dtypes.h"
#include "core/fail.h"
#include "core/parse_number.h"
#include "formats/latin1.h"

namespace tensord::formats {
namespace {

constexpr std::uint32_t kMaxDictBytes = 1 << 20;
constexpr int kMaxRecordDepth = 32;
constexpr std::int64_t kMaxElementBytes = INT32_MAX;  // NumPy's own limit.

// For a code such as "<f4", "|S3" or "<M8[ns]".
ValueType type_of_code(std::string_view code) {
  ValueType type{.code = std::string(code)};
  const std::string_view rest = code.substr(code.find_first_of("<>|=") == 0 ? 1 : 0);
  type.dtype = find_dtype(&DTypeInfo::npy, rest);
  const auto starts_with_any = [&](const char* kinds) { return rest.find_first_of(kinds) == 0; };
  if (starts_with_any("O")) {
    type.has_objects = true;
    return type;
  }
  const std::string_view sized = starts_with_any("Mm") ? rest.substr(0, rest.find('[')) : rest;
  const auto count = parse_number<std::int32_t>(sized.substr(sized.empty() ? 0 : 1));
  constexpr std::array kOthers = {"M8", "m8", "f12", "f16", "c24", "c32"};
  if (!count || *count < 0 ||
      !(type.dtype || starts_with_any("SaUV") || std::ranges::count(kOthers, sized) > 0))
    fail(ErrorCode::kUnsupported, "it has the unknown type ", quote(code));
  type.size = std::int64_t{*count} * (starts_with_any("U") ? 4 : 1);
  return type;
}

// As much of Python's literals as the dict needs.
class DictParser {
 public:
  explicit DictParser(std::string_view text) : rest_(text) {}

  NpyHeader dict() {
    NpyHeader header;
    std::optional<bool> column_major;
    std::optional<Shape> shape;
    expect("{");
    for (bool more = true; !accept("}"); more = accept(",")) {
      if (!more) refuse();
      const std::string_view key = string();
      expect(":");
      if (key == "descr") {
        std::tie(header.type, header.descr) = descr();
      } else if (key == "fortran_order") {
        column_major = accept("True");
        if (!*column_major) expect("False");
      } else if (key == "shape") {
        shape = tuple();
      } else {
        refuse();
      }
    }
    if (header.descr.empty() || !column_major || !shape)
      fail_invalid("its header lacks descr, fortran_order or shape");
    header.column_major = *column_major;
    header.shape = std::move(*shape);
    return header;
  }

  // With the text that spells it.
  std::pair<ValueType, std::string_view> descr() {
    accept("");
    const std::string_view start = rest_;
    ValueType parsed = type(0);
    if (!parsed.shape.empty()) refuse();
    return {std::move(parsed), start.substr(0, start.size() - rest_.size())};
  }

 private:
  [[noreturn]] void refuse() const {
    fail_invalid("its header is malformed at ", quote(rest_.substr(0, 20)));
  }

  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
    const bool found = rest_.starts_with(token);
    if (found) rest_.remove_prefix(token.size());
    return found;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse();
  }

  std::string_view string() {
    accept("u");  // Python 2 wrote it.
    const char* const mark = accept("'") ? "'" : "\"";
    if (*mark == '"') expect(mark);
    for (std::size_t end = 0; end < rest_.size(); end += rest_[end] == '\\' ? 2 : 1) {
      if (rest_[end] == *mark) return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
    }
    refuse();
  }

  // A code, a list of fields, or a type and a shape in parentheses.
  ValueType type(int depth) {
    if (depth > kMaxRecordDepth)
      fail_invalid("its type nests more than ", kMaxRecordDepth, " deep");
    if (accept("(")) return shaped_type(depth);
    if (!accept("[")) return type_of_code(string());
    ValueType record;
    for (bool more = true; !accept("]"); more = accept(",")) {
      if (!more) refuse();
      expect("(");
      const std::string_view name = field_name();
      expect(",");
      ValueType& field = record.fields.emplace_back(shaped_type(depth));
      field.name = name;
      record.has_objects |= field.has_objects;
      if ((record.size += field.size) > kMaxElementBytes) refuse();
    }
    return record;
  }

  // Alone, or after a title.
  std::string_view field_name() {
    if (!accept("(")) return string();
    string();
    expect(",");
    const std::string_view name = string();
    expect(")");
    return name;
  }

  // A type, perhaps a shape, and the closing parenthesis.
  ValueType shaped_type(int depth) {
    ValueType shaped = type(depth + 1);
    if (accept(",")) {
      const Shape shape = tuple();
      for (const std::int64_t size : shape) {
        if (size < 0 || __builtin_mul_overflow(shaped.size, size, &shaped.size) ||
            shaped.size > kMaxElementBytes)
          refuse();
      }
      shaped.shape.insert(shaped.shape.begin(), shape.begin(), shape.end());
    }
    expect(")");
    return shaped;
  }

  Shape tuple() {
    Shape shape;
    expect("(");
    for (bool more = true; !accept(")"); more = accept(",")) {
      if (shape.size() == 2 * kMaxRank)  // Which is NumPy's own limit.
        fail_invalid("its shape has more than ", shape.size(), " dimensions; the limit is ",
                     kMaxRank);
      const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), shape.emplace_back());
      if (!more || error != std::errc()) refuse();
      rest_.remove_prefix(static_cast<std::size_t>(end - rest_.begin()));
      accept("L");  // Python 2 wrote it.
    }
    return shape;
  }

  std::string_view rest_;
};

}  // namespace

std::optional<ValueType> parse_descr(std::string_view text) {
  constexpr std::size_t kRestOfDictBytes = 1024;
  if (text.size() > kMaxDictBytes - kRestOfDictBytes) return std::nullopt;
  try {
    auto [type, spelled] = DictParser(text).descr();
    if (spelled == text) return std::move(type);
  } catch (const Error&) {  // Then it is some other text.
  }
  return std::nullopt;
}

std::optional<NpyHeader> read_npy_header(const ByteReader& read) {
  std::array<char, kNpyMagic.size()> magic{};
  read(writable_bytes_of(magic));
  if (std::string_view(magic.data(), magic.size()) != kNpyMagic) return std::nullopt;
  std::array<std::uint8_t, 2> versions{};
  read(writable_bytes_of(versions));
  const int version = versions[0];
  if (version < 1 || version > 3)
    fail(ErrorCode::kUnsupported, "it has the unknown .npy version ", version);
  std::uint32_t length = 0;
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  read(writable_bytes_of(length).first(length_bytes));
  if (length > kMaxDictBytes)
    fail_invalid("its header has ", length, " bytes; the limit is ", kMaxDictBytes);
  std::string dict(length, ' ');
  read(std::as_writable_bytes(std::span(dict)));
  NpyHeader header = DictParser(dict).dict();
  if (version < 3) header.descr = utf8_from_latin1(header.descr);
  if (!is_utf8(header.descr)) fail_invalid("its header is not valid UTF-8");
  header.size = magic.size() + versions.size() + length_bytes + length;
  return header;
}

std::string descr_of(DType dtype) {
  const std::string_view code = info_of(dtype).npy;
  if (code.empty())
    fail(ErrorCode::kUnsupported, "NumPy's formats cannot hold ", dtype, "; use safetensors");
  return str_cat("'", element_size(dtype) == 1 ? "|" : "<", code, "'");
}

std::string format_npy_header(std::string_view descr, Dims shape) {
  std::string dict = str_cat("{'descr': ", descr, ", 'fortran_order': False, 'shape': (");
  for (const std::int64_t size : shape) dict += str_cat(size, ", ");
  dict += "), }";
  // Version 3 has UTF-8, and room for a long header.
  const bool is_plain = dict.size() < 65'000 && utf8_from_latin1(dict) == dict;
  const std::size_t length_bytes = is_plain ? 2 : 4;
  const std::size_t prefix_bytes = kNpyMagic.size() + 2 + length_bytes;
  dict.resize(round_up(prefix_bytes + dict.size() + 1, 64) - prefix_bytes - 1, ' ');
  dict += '\n';
  const std::size_t length = dict.size();
  return std::string(kNpyMagic) + (is_plain ? '\1' : '\3') + '\0' +
         std::string(reinterpret_cast<const char*>(&length), length_bytes) + dict;
}

}  // namespace tensord::formats
