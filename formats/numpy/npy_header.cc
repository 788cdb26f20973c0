#include "formats/numpy/npy_header.h"

#include <algorithm>
#include <charconv>

#include "core/dtypes.h"
#include "core/fail.h"

namespace tensord::formats {
namespace {

constexpr std::uint32_t kMaxDictBytes = 1 << 20;

// As much of Python's literals as the dict needs.
class DictParser {
 public:
  explicit DictParser(std::string_view text) : rest_(text) {}

  NpyHeader parse() {
    std::optional<std::string_view> descr;
    std::optional<bool> column_major;
    std::optional<Shape> shape;
    expect("{");
    for (bool more = true; !accept("}"); more = accept(",")) {
      if (!more) refuse();
      const std::string_view key = string();
      expect(":");
      if (key == "descr") {
        descr = accept("[") ? skip_record() : string();
      } else if (key == "fortran_order") {
        column_major = accept("True");
        if (!*column_major) expect("False");
      } else if (key == "shape") {
        shape = tuple();
      } else {
        refuse();
      }
    }
    if (!descr || !column_major || !shape)
      fail_invalid("its header lacks descr, fortran_order or shape");

    NpyHeader header{0, std::move(*shape), std::string(*descr), std::nullopt};
    const std::string_view code = descr->substr(descr->find_first_of("<>|=") == 0 ? 1 : 0);
    if (const std::optional<DType> dtype = find_dtype(&DTypeInfo::npy, code)) {
      header.encoding = {*dtype, descr->starts_with('>'), *column_major};
      check_shape(header.shape, header.encoding->dtype);
    }
    return header;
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
    const char* const mark = accept("'") ? "'" : "\"";
    if (*mark == '"') expect(mark);
    const std::size_t end = rest_.find(mark);
    if (end == std::string_view::npos) refuse();
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  // Nothing after the list of fields has a square bracket.
  std::string_view skip_record() {
    const std::size_t end = rest_.rfind(']');
    if (end == std::string_view::npos) refuse();
    rest_.remove_prefix(end + 1);
    return "structured";
  }

  Shape tuple() {
    Shape shape;
    expect("(");
    for (bool more = true; !accept(")"); more = accept(",")) {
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

NpyHeader read_npy_header(const ByteReader& read) {
  std::array<char, 8> start{};
  read(writable_bytes_of(start));
  if (!std::string_view(start.data(), start.size()).starts_with(kNpyMagic))
    fail_invalid("it is not a .npy array");
  const int version = static_cast<unsigned char>(start[6]);
  if (version < 1 || version > 3)
    fail(ErrorCode::kUnsupported, "it has the unknown .npy version ", version);
  std::uint32_t length = 0;
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  read(writable_bytes_of(length).first(length_bytes));
  if (length > kMaxDictBytes)
    fail_invalid("its header has ", length, " bytes; the limit is ", kMaxDictBytes);
  std::string dict(length, ' ');
  read(std::as_writable_bytes(std::span(dict)));
  NpyHeader header = DictParser(dict).parse();
  header.size = start.size() + length_bytes + length;
  return header;
}

std::string format_npy_header(DType dtype, Dims shape) {
  const std::string_view code = info_of(dtype).npy;
  if (code.empty())
    fail(ErrorCode::kUnsupported, "NumPy's formats cannot hold ", dtype, "; use safetensors");
  std::string dict = str_cat("{'descr': '", element_size(dtype) == 1 ? "|" : "<", code,
                             "', 'fortran_order': False, 'shape': (");
  for (const std::int64_t size : shape) dict += str_cat(size, ", ");
  dict += "), }";
  constexpr std::size_t kPrefixBytes = 10;
  dict.resize(round_up(kPrefixBytes + dict.size() + 1, 64) - kPrefixBytes - 1, ' ');
  dict += '\n';
  return std::string(kNpyMagic) + '\1' + '\0' + static_cast<char>(dict.size() & 255) +
         static_cast<char>(dict.size() >> 8) + dict;
}

}  // namespace tensord::formats
