// A tensor as text, for people.
#include <algorithm>
#include <array>
#include <charconv>
#include <ostream>

#include "client/tensor/tensor_impl.h"
#include "ops/transfer.h"

namespace tensord {
namespace {

constexpr std::int64_t kMostShownWhole = 1000;  // These two are NumPy's and PyTorch's.
constexpr std::int64_t kEdgeItems = 3;
// Edges alone can be too many, in many dimensions.
constexpr std::size_t kMostShown = 10'000;
constexpr std::string_view kOpening = "tensord::Tensor(";
constexpr std::string_view kEllipsis = "...";

// The fewest digits that tell it from every other float.
std::string shortest(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), static_cast<float>(value)).ptr};
}

std::string text_of_element(const ops::View& element) {
  const Scalar value = ops::read_scalar(element);
  const bool is_narrow = kind_of(element.dtype) == Kind::kReal && element.dtype != DType::kFloat64;
  if (is_narrow) return shortest(std::get<double>(value.value()));
  if (element.dtype != DType::kComplex64) return to_string(value);
  const auto number = std::get<std::complex<double>>(value.value());
  return str_cat("(", shortest(number.real()), std::signbit(number.imag()) ? "" : "+",
                 shortest(number.imag()), "j)");
}

// Writes nested lists, with all elements as wide as the widest.
class Printer {
 public:
  explicit Printer(const ops::View& view) : is_summary_(numel(view.shape) > kMostShownWhole) {
    add(view, kOpening.size() + 1);
  }

  std::string text() const {
    std::size_t width = 0;
    for (const Item& item : items_) width = std::max(width, item.element.size());
    std::string out;
    for (const auto& [before, element] : items_)
      out.append(before).append(width - element.size(), ' ').append(element);
    return out + punctuation_;
  }

 private:
  struct Item {
    std::string before;
    std::string element;
  };

  void add(const ops::View& view, std::size_t indent) {
    if (view.shape.empty()) {
      items_.push_back({std::exchange(punctuation_, {}), text_of_element(view)});
      return;
    }
    const std::size_t breaks = view.shape.size() - 1;
    const std::string separator =
        breaks == 0 ? ", " : "," + std::string(breaks, '\n') + std::string(indent, ' ');
    const std::int64_t size = view.shape[0];
    const auto step = view.strides[0] * static_cast<std::int64_t>(element_size(view.dtype));
    punctuation_ += '[';
    for (std::int64_t i = 0; i < size; ++i) {
      if (i > 0) punctuation_ += separator;
      if (items_.size() >= kMostShown) {
        punctuation_ += kEllipsis;
        break;
      }
      if (is_summary_ && i == kEdgeItems && size > 2 * kEdgeItems) {
        punctuation_.append(kEllipsis).append(separator);
        i = size - kEdgeItems;
      }
      add({view.data + i * step, view.dtype, view.shape.subspan(1), view.strides.subspan(1),
           view.accelerator},
          indent + 1);
    }
    punctuation_ += ']';
  }

  const bool is_summary_;
  std::vector<Item> items_;
  std::string punctuation_;  // Since the last item.
};

// Nothing while someone else writes to it, or where its GPU cannot be used.
std::optional<std::string> text_of_values(const Tensor& tensor) {
  if (tensor.numel() == 0) return "[]";
  const Tensor shown = is_opaque(tensor.dtype()) ? tensor.view_dtype(DType::kUInt8) : tensor;
  try {
    const Guard guard = shown.read({.timeout = kNoWait, .allow_torn = true});
    return Printer(internal::impl_of(shown).view()).text();
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return str_cat(kOpening, "undefined)");
  const std::optional<std::string> values = text_of_values(tensor);
  const bool shows_shape = !values || tensor.numel() == 0 || tensor.numel() > kMostShownWhole;
  return str_cat(kOpening, values.value_or(std::string(kEllipsis)),
                 shows_shape ? str_cat(", shape=", tensor.shape()) : "", ", dtype=", tensor.dtype(),
                 tensor.device().is_cuda() ? ", device=" + to_string(tensor.device()) : "",
                 tensor.name().empty() ? "" : ", name=" + quote(tensor.name()),
                 tensor.readonly() ? ", readonly" : "", tensor.atomic() ? ", atomic" : "",
                 tensor.torn() ? ", torn" : "", ")");
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << to_string(tensor);
}
std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }
std::ostream& operator<<(std::ostream& out, ErrorCode code) { return out << to_string(code); }

}  // namespace tensord
