#include "core/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "core/fail.h"

namespace tensord {
namespace {

// The length of the well-formed UTF-8 sequence that starts `text`, or 0.
std::size_t sequence_length(std::string_view text) noexcept {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  std::uint32_t point = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    point = point << 6 | (static_cast<unsigned char>(next) & 0x3FU);
  }
  constexpr std::array<std::uint32_t, 5> kShortest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
  return point < kShortest[length] || point > 0x10FFFF || surrogate ? 0 : length;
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

bool starts_with_control(std::string_view text) noexcept {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead == 0xC2 && text.size() > 1) return static_cast<unsigned char>(text[1]) < 0xA0;
  return lead < 0x20 || lead == 0x7F;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 400;
  std::string out = "\"";
  while (!text.empty() && out.size() < kLongest) {
    std::size_t length = sequence_length(text);
    if (length == 0 || starts_with_control(text)) {
      out += "\\x" + format_hex(static_cast<unsigned char>(text[0])).substr(14);
      length = 1;
    } else {
      if (text[0] == '"' || text[0] == '\\') out += '\\';
      out += text.substr(0, length);
    }
    text.remove_prefix(length);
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

std::string format_duration(std::chrono::nanoseconds duration) {
  const auto milliseconds = std::chrono::round<std::chrono::milliseconds>(duration).count();
  if (milliseconds < 1000) return str_cat(milliseconds, " ms");
  return one_decimal(static_cast<double>(milliseconds) / 1000) + " s";
}

std::string format_hex(std::uint64_t value) {
  std::string out(16, '0');
  for (auto digit = out.rbegin(); digit != out.rend(); ++digit, value >>= 4) {
    *digit = "0123456789abcdef"[value & 15];
  }
  return out;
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

}  // namespace tensord
