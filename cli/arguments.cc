#include "cli/arguments.h"

#include <algorithm>
#include <optional>

#include "core/parse_number.h"

namespace tensord::cli {
namespace {

// People may write a plus sign.
template <typename T>
std::optional<T> typed_number(std::string_view text) {
  return parse_number<T>(text.substr(text.starts_with('+') && !text.starts_with("+-") ? 1 : 0));
}

std::optional<std::complex<double>> parse_complex(std::string_view text) {
  if (!text.ends_with('j')) return std::nullopt;
  text.remove_suffix(1);
  if (const auto imaginary = typed_number<double>(text)) return std::complex(0.0, *imaginary);
  for (std::size_t sign = 1; (sign = text.find_first_of("+-", sign)) != std::string_view::npos;
       ++sign) {
    const auto real = typed_number<double>(text.substr(0, sign));
    const auto imaginary = typed_number<double>(text.substr(sign));
    if (real && imaginary) return std::complex(*real, *imaginary);
  }
  return std::nullopt;
}

std::string without_brackets(const std::string& text) {
  const bool bracketed = (text.starts_with('[') && text.ends_with(']')) ||
                         (text.starts_with('(') && text.ends_with(')'));
  return bracketed ? text.substr(1, text.size() - 2) : text;
}

}  // namespace

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else if (c != ' ' || !parts.back().empty()) {
      parts.back() += c;
    }
  }
  for (std::string& part : parts) part.erase(part.find_last_not_of(' ') + 1);
  return parts;
}

std::int64_t parse_integer(const std::string& text) {
  if (const auto value = typed_number<std::int64_t>(text)) return *value;
  throw UsageError("\"" + text + "\" is not a whole number of 64 bits");
}

std::uint64_t parse_version(const std::string& text) {
  if (const auto value = typed_number<std::uint64_t>(text)) return *value;
  throw UsageError("\"" + text + "\" is not a version; `tensorctl versions` lists them");
}

Timeout parse_timeout(const std::string& text) {
  const auto seconds = typed_number<double>(text);
  if (seconds && *seconds >= 0) return std::chrono::duration<double>(*seconds);
  throw UsageError("\"" + text + "\" is not a timeout; write seconds, such as 30 or 0.5");
}

Scalar parse_scalar(const std::string& text) {
  if (text == "true" || text == "True") return true;
  if (text == "false" || text == "False") return false;
  if (const auto value = typed_number<std::int64_t>(text)) return *value;
  if (const auto value = typed_number<std::uint64_t>(text)) return *value;
  if (const auto value = typed_number<double>(text)) return *value;
  if (const auto value = parse_complex(text)) return *value;
  throw UsageError("\"" + text + "\" is not a number");
}

Shape parse_shape(const std::string& text) {
  std::string list = without_brackets(text);
  std::replace(list.begin(), list.end(), 'x', ',');
  std::vector<std::string> parts = split(list, ',');
  if (parts.back().empty()) parts.pop_back();  // Python writes "(3,)".
  Shape shape;
  for (const std::string& part : parts) {
    const auto size = typed_number<std::int64_t>(part);
    if (!size)
      throw UsageError("\"" + text + "\" is not a shape; write sizes of 64 bits, such as 2,3");
    shape.push_back(*size);
  }
  return shape;
}

Tensor apply_slice(Tensor tensor, const std::string& text) {
  if (text.empty()) return tensor;
  std::int64_t dim = 0;
  for (const std::string& part : split(without_brackets(text), ',')) {
    std::vector<std::string> bounds = split(part, ':');
    if (bounds.size() == 1) {
      tensor = tensor.select(dim, parse_integer(part));
      continue;
    }
    if (bounds.size() > 3)
      throw UsageError("\"" + part + "\" is not a slice; write START:STOP:STEP");
    bounds.resize(3);
    const auto bound = [&bounds](std::size_t i, std::int64_t otherwise) {
      return bounds[i].empty() ? otherwise : parse_integer(bounds[i]);
    };
    tensor = tensor.slice(dim++, bound(0, 0), bound(1, Tensor::kEnd), bound(2, 1));
  }
  return tensor;
}

Rows apply_slice(const Table& table, const std::string& text) {
  if (text.empty()) return table.rows();
  const std::vector<std::string> bounds = split(without_brackets(text), ':');
  if (bounds.size() == 1) return table.gather(std::vector{parse_integer(bounds[0])});
  if (bounds.size() != 2) throw UsageError("a table's slice is one index, or START:STOP");
  return table.rows(bounds[0].empty() ? 0 : parse_integer(bounds[0]),
                    bounds[1].empty() ? Tensor::kEnd : parse_integer(bounds[1]));
}

}  // namespace tensord::cli
