#include "cli/values.h"

#include <array>
#include <charconv>
#include <cmath>

#include "cli/report.h"
#include "core/dtypes.h"

namespace tensord::cli {
namespace {

constexpr std::int64_t kSummaryAbove = 1000;
constexpr std::int64_t kEdgeItems = 3;

template <typename T>
std::string format(T value, Notation notation) {
  if constexpr (std::is_same_v<T, std::uint8_t>) {
    // An opaque dtype's byte, written so that it is not taken for its value.
    constexpr std::string_view kDigits = "0123456789abcdef";
    const std::string text = {'0', 'x', kDigits[value / 16], kDigits[value % 16]};
    return notation == Notation::kJson ? '"' + text + '"' : text;
  } else if constexpr (std::is_integral_v<T>) {
    return to_string(Scalar(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    if (notation == Notation::kJson) {
      if (std::isfinite(value)) return to_string(Scalar(value));
      return std::isnan(value) ? "\"NaN\"" : value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
    }
    // A float's shortest digits, read as a double, print as themselves.
    std::array<char, 32> digits{};
    double shortest = value;
    std::from_chars(digits.begin(), std::to_chars(digits.begin(), digits.end(), value).ptr,
                    shortest);
    return to_string(Scalar(shortest));
  } else {
    const std::string real = format(value.real(), notation);
    const std::string imaginary = format(value.imag(), notation);
    if (notation == Notation::kJson) return "[" + real + "," + imaginary + "]";
    return real + (imaginary.starts_with('-') ? "" : "+") + imaginary + "j";
  }
}

template <typename T>
struct Printer {
  void operator()(std::ostream& out) const { print(out, 0, 0); }

  void print(std::ostream& out, std::size_t dim, std::int64_t position) const {
    if (dim == shape.size()) {
      out << format<T>(values[static_cast<std::size_t>(position)], notation);
      return;
    }
    const bool innermost = dim + 1 == shape.size();
    const std::string separator = notation == Notation::kJson ? ","
                                  : innermost                 ? ", "
                                                              : ",\n" + std::string(dim + 1, ' ');
    const bool elide = notation == Notation::kSummary && std::ssize(values) > kSummaryAbove;
    out << '[';
    for (std::int64_t i = 0; i < shape[dim] && out; ++i) {
      if (i > 0) out << separator;
      if (elide && i == kEdgeItems && shape[dim] > 2 * kEdgeItems) {
        out << "..." << separator;
        i = shape[dim] - kEdgeItems;
      }
      print(out, dim + 1, position * shape[dim] + i);
    }
    out << ']';
  }

  std::vector<T> values;
  Shape shape;
  Notation notation;
};

template <typename T>
Printer<T> snapshot(const Tensor& tensor, Notation notation) {
  return {tensor.tolist<T>(), tensor.shape(), notation};
}

// One row's elements in a field that is not text.
template <typename T>
void print_array(std::ostream& out, const Field& field, std::span<const T> elements) {
  using Printed = std::conditional_t<kIsSmallFloat<T>, float,
                                     std::conditional_t<std::is_same_v<T, std::uint8_t>, int, T>>;
  Printer<Printed> printer{{}, field.shape, Notation::kJson};
  for (const T element : elements) printer.values.push_back(static_cast<Printed>(element));
  if (field.kind != FieldKind::kFixed) {
    std::int64_t length = std::ssize(elements);
    for (const std::int64_t size : field.shape) length /= size;
    printer.shape.insert(printer.shape.begin(), length);
  }
  printer(out);
}

}  // namespace

void print_table_rows(std::ostream& out, const std::vector<Field>& fields, const Rows& rows) {
  for (std::int64_t row = 0; row < rows.size() && out; ++row) {
    for (const Field& field : fields) {
      out << (&field == fields.data() ? '{' : ',') << Json(field.key) << ':';
      if (field.kind == FieldKind::kText) {
        out << Json(rows.text(field.key, row)).dump(-1, ' ', false, Json::error_handler_t::replace);
      } else {
        visit_dtype(field.dtype,
                    [&]<typename T>(T) { print_array(out, field, rows.span<T>(field.key, row)); });
      }
    }
    out << "}\n";
  }
}

std::function<void(std::ostream&)> snapshot_values(const Tensor& tensor, Notation notation) {
  if (is_opaque(tensor.dtype()))
    return snapshot<std::uint8_t>(tensor.view_dtype(DType::kUInt8), notation);
  // Each dtype is read as a type that holds all its values.
  const DTypeInfo& info = info_of(tensor.dtype());
  switch (info.kind) {
    case Kind::kBool: return snapshot<bool>(tensor, notation);
    case Kind::kInteger:
      if (info.size + (info.is_unsigned ? 1 : 0) <= 2)
        return snapshot<std::int16_t>(tensor, notation);
      if (info.is_unsigned) return snapshot<std::uint64_t>(tensor, notation);
      return snapshot<std::int64_t>(tensor, notation);
    case Kind::kReal:
      if (info.size <= sizeof(float)) return snapshot<float>(tensor, notation);
      return snapshot<double>(tensor, notation);
    case Kind::kComplex: break;
  }
  if (info.size <= 2 * sizeof(float)) return snapshot<std::complex<float>>(tensor, notation);
  return snapshot<std::complex<double>>(tensor, notation);
}

}  // namespace tensord::cli
