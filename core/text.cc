#include "core/text.h"

#include <tensord/dtype.h>
#include <tensord/scalar.h>

#include <array>
#include <cctype>
#include <charconv>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <locale>

#include "core/fail.h"

namespace tensord {
namespace {

// The length of the well-formed UTF-8 sequence that starts `text`, or 0.
std::size_t sequence_length(std::string_view text) noexcept {
  if (static_cast<unsigned char>(text[0]) < 0x80) return 1;
  // Not a locale's: in the wheel, locales come from the system's runtime, which may lack this
  // facet.
  struct Utf8 : std::codecvt<char32_t, char8_t, std::mbstate_t> {};
  const auto* const first = reinterpret_cast<const char8_t*>(text.data());
  const char8_t* next = first;
  std::mbstate_t state{};
  char32_t point = 0;
  char32_t* unused = nullptr;
  Utf8().in(state, first, first + text.size(), next, &point, &point + 1, unused);
  const bool surrogate = point >= 0xD800 && point <= 0xDFFF;  // libstdc++ 12 lets them pass.
  return surrogate ? 0 : static_cast<std::size_t>(next - first);
}

// Moves the first character of `text`, or its first byte as an escape, to `out`.
void take_printable(std::string_view& text, std::string& out) {
  const std::size_t length = starts_with_control(text) ? 0 : sequence_length(text);
  out += text.substr(0, length);
  if (length == 0) out += "\\x" + format_hex(static_cast<unsigned char>(text[0])).substr(14);
  text.remove_prefix(std::max<std::size_t>(length, 1));
}

std::string one_decimal(double value) {
  std::array<char, 32> digits{};
  return {digits.data(),
          std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed, 1).ptr};
}

// The bytes in one `unit`, which is in lower case, or 0 if there is no such unit.
double unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t prefix = std::string_view("kmgt").find(unit[0]);
  if (prefix == std::string_view::npos) return 0;
  const auto power = static_cast<double>(prefix + 1);
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000.0, power);
  return unit.empty() || unit == "i" || unit == "ib" ? std::pow(1024.0, power) : 0;
}

}  // namespace

bool is_utf8(std::string_view text) noexcept {
  while (!text.empty()) {
    const std::size_t length = sequence_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

void check_utf8(std::string_view text) {
  if (!is_utf8(text)) fail_invalid("the text ", quote(text), " is not valid UTF-8");
}

bool starts_with_control(std::string_view text) noexcept {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead == 0xC2 && text.size() > 1) return static_cast<unsigned char>(text[1]) < 0xA0;
  return lead < 0x20 || lead == 0x7F;
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) take_printable(text, out);
  return out;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 400;
  std::string out = "\"";
  while (!text.empty() && out.size() < kLongest) {
    if (text[0] == '"' || text[0] == '\\') out += '\\';
    take_printable(text, out);
  }
  return out + (text.empty() ? "\"" : "\"...");
}

std::string format_shape(std::span<const std::int64_t> shape) {
  std::string out = "[";
  for (const std::int64_t size : shape) out += str_cat(out.size() > 1 ? ", " : "", size);
  return out + "]";
}

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return str_cat(bytes, " B");
  constexpr std::array<std::string_view, 6> kUnits = {" KiB", " MiB", " GiB",
                                                      " TiB", " PiB", " EiB"};
  const auto power = static_cast<std::size_t>(63 - std::countl_zero(bytes)) / 10;
  const double value = static_cast<double>(bytes) / static_cast<double>(1ULL << (10 * power));
  return str_cat(one_decimal(value), kUnits[power - 1]);
}

std::string format_seconds(double seconds) {
  const auto milliseconds = std::llround(seconds * 1000);
  return milliseconds < 1000 ? str_cat(milliseconds, " ms") : one_decimal(seconds) + " s";
}

std::string format_hex(std::uint64_t value) {
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%016" PRIx64, value);
  return digits.data();
}

std::uint64_t parse_bytes(std::string_view text) {
  double count = 0;
  const auto [rest, error] =
      std::from_chars(text.begin(), text.end(), count, std::chars_format::fixed);
  std::string unit(rest, text.end());
  unit.erase(0, unit.find_first_not_of(' '));
  for (char& c : unit) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const double bytes = count * unit_bytes(unit);
  if (error != std::errc() || !(bytes >= 1 && bytes < 0x1p62)) {
    fail_invalid(quote(text), " is not a size; write a positive one such as 512MiB or 8GiB");
  }
  return static_cast<std::uint64_t>(bytes);
}

namespace internal {

void append(std::string& out, std::string_view text) { out += text; }
void append(std::string& out, std::span<const std::int64_t> shape) { out += format_shape(shape); }
void append(std::string& out, DType dtype) { out += to_string(dtype); }
void append_number(std::string& out, std::int64_t value) { out += std::to_string(value); }
void append_number(std::string& out, std::uint64_t value) { out += std::to_string(value); }
void append_number(std::string& out, const Scalar& value) { out += to_string(value); }

}  // namespace internal
}  // namespace tensord
