// Building the text of messages.
#pragma once

#include <tensord/device.h>
#include <tensord/dtype.h>
#include <tensord/scalar.h>

#include <chrono>
#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace tensord {

// In double quotes, escaped so that it stays one line of plain text, and cut if very long.
std::string quote(std::string_view text);

std::string format_shape(std::span<const std::int64_t> shape);   // "[4, 3]"
std::string format_bytes(std::uint64_t bytes);                   // "1.5 GiB"
std::string format_duration(std::chrono::nanoseconds duration);  // "250 ms"
std::string format_hex(std::uint64_t value);                     // 16 digits

// "8GiB", "1.5 G", "500MB" or a plain number. KB, MB, GB and TB are powers of 1000; the others
// are powers of 1024.
std::uint64_t parse_bytes(std::string_view text);

bool is_utf8(std::string_view text) noexcept;

// Whether `text`, which is not empty, starts with a C0 or C1 control character or DEL.
bool starts_with_control(std::string_view text) noexcept;

namespace internal {

inline void append(std::string& out, std::string_view text) { out += text; }
inline void append(std::string& out, std::span<const std::int64_t> shape) {
  out += format_shape(shape);
}
template <std::integral T>
void append(std::string& out, T value) {
  out += std::to_string(value);
}
inline void append(std::string& out, DType dtype) { out += to_string(dtype); }
template <std::same_as<Scalar> T>
void append(std::string& out, const T& scalar) {
  out += to_string(scalar);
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
