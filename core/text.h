// Building the text of messages. Nearly every file includes this one, so it includes little.
#pragma once

#include <tensord/export.h>

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace tensord {

enum class DType : std::uint8_t;
class Scalar;

// With control characters and bytes that are not UTF-8 written as \xNN, so that text from a file or
// a user stays one line and cannot drive a terminal.
TENSORD_API std::string printable(std::string_view text);

// The same in double quotes, with quotes and backslashes escaped, and cut if very long.
TENSORD_API std::string quote(std::string_view text);

TENSORD_API std::string format_bytes(std::uint64_t bytes);      // "1.5 GiB"
std::string format_shape(std::span<const std::int64_t> shape);  // "[4, 3]"
std::string format_hex(std::uint64_t value);                    // 16 digits
std::string format_seconds(double seconds);                     // "250 ms" or "1.5 s"

// For any std::chrono duration.
template <typename Duration>
std::string format_duration(Duration duration) {
  using Period = typename Duration::period;
  return format_seconds(static_cast<double>(duration.count()) * Period::num / Period::den);
}

// "8GiB", "1.5 G", "500MB" or a plain number. KB, MB, GB and TB are powers of 1000; the others
// are powers of 1024.
TENSORD_API std::uint64_t parse_bytes(std::string_view text);

bool is_utf8(std::string_view text) noexcept;
void check_utf8(std::string_view text);

// Whether `text`, which is not empty, starts with a C0 or C1 control character or DEL.
bool starts_with_control(std::string_view text) noexcept;

namespace internal {

// Out of line, so that each message costs the compiler only a few calls.
void append(std::string& out, std::string_view text);
void append(std::string& out, std::span<const std::int64_t> shape);
void append(std::string& out, DType dtype);
void append_number(std::string& out, std::int64_t value);
void append_number(std::string& out, std::uint64_t value);
void append_number(std::string& out, const Scalar& value);

template <std::integral T>
void append(std::string& out, T value) {
  append_number(out, std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>{value});
}
template <std::same_as<Scalar> T>
void append(std::string& out, const T& scalar) {
  append_number(out, scalar);
}

}  // namespace internal

// Joins text, integers, shapes, dtypes and scalars.
template <typename... Parts>
std::string str_cat(const Parts&... parts) {
  std::string out;
  (internal::append(out, parts), ...);
  return out;
}

}  // namespace tensord
