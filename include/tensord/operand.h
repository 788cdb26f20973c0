#pragma once

#include <tensord/dtype.h>
#include <tensord/export.h>
#include <tensord/scalar.h>
#include <tensord/shape.h>

#include <concepts>
#include <iterator>
#include <memory>
#include <span>
#include <utility>
#include <variant>

namespace tensord {

class Tensor;

namespace shm {
struct GuardState;
}  // namespace shm
namespace internal {
struct Access;
struct TensorImpl;

template <typename T>
concept HasElements = requires(const T& values) {
  { *std::data(values) } -> std::convertible_to<std::complex<double>>;
  std::size(values);
}
|| requires(const T& values) { std::data(values)->bits(); };

// A matrix has data() and size() too, but its elements may have gaps, or another order.
template <typename T>
concept Contiguous = HasElements<T> && requires(const T& values) {
  { std::begin(values) } -> std::contiguous_iterator;
};
}  // namespace internal

// Makes another library's arrays operands. A specialization has `static ArrayView view(T&&)`, for
// variables and for temporaries, as in <tensord/eigen.h> and <tensord/torch.h>.
template <typename T>
struct ArrayAdapter {};

namespace internal {
template <typename T>
concept Adapted = requires(T&& values) {
  ArrayAdapter<std::remove_cvref_t<T>>::view(std::forward<T>(values));
};

template <typename T>
concept Viewable = Adapted<T> || HasElements<std::remove_cvref_t<T>>;
}  // namespace internal

// Elements in the caller's own memory, which must outlive the call that reads them. A temporary
// container is moved into the view, so that it does.
struct ArrayView {
  // `data` is the element at index 0, aligned for the dtype. Strides count elements, may be zero or
  // negative, and are row-major if left out.
  ArrayView(const void* data, DType dtype, Shape shape, Strides strides = {})
      : data(data), dtype(dtype), shape(std::move(shape)), strides(std::move(strides)) {}

  // A vector, array or span as one dimension, or whatever has an ArrayAdapter.
  template <internal::Viewable Values>
  explicit ArrayView(Values&& values)  // NOLINT(bugprone-forwarding-reference-overload)
      : ArrayView(view(std::forward<Values>(values))) {}

  // A vector, array or span, row-major in a shape with as many elements.
  template <internal::Viewable Values>
  ArrayView(Values&& values, Shape shape) : ArrayView(flat(std::forward<Values>(values))) {
    reshape(std::move(shape));
  }

  const void* data;
  DType dtype;
  Shape shape;
  Strides strides;
  bool is_cuda = false;               // `data` is in a GPU's memory.
  std::shared_ptr<const void> owner;  // If it is set, it keeps `data` valid.

 private:
  template <typename Values>
  static ArrayView view(Values&& values) {
    if constexpr (internal::Adapted<Values>) {
      return ArrayAdapter<std::remove_cvref_t<Values>>::view(std::forward<Values>(values));
    } else {
      return flat(std::forward<Values>(values));
    }
  }

  template <typename Values>
  static ArrayView flat(Values&& values) {
    using Container = std::remove_cvref_t<Values>;
    static_assert(
        internal::Contiguous<Container>,
        "tensord: these elements may not be consecutive; include <tensord/eigen.h> for "
        "Eigen's types and give no shape, or pass ArrayView(data, dtype, shape, strides)");
    static_assert(!std::is_same_v<std::remove_extent_t<Container>, char>,
                  "tensord: a string literal is no array; for its bytes, pass a std::string_view");
    if constexpr (std::is_lvalue_reference_v<Values> || std::is_array_v<Container> ||
                  std::ranges::enable_borrowed_range<Container>) {
      return {std::data(values), dtype_of<std::remove_pointer_t<decltype(std::data(values))>>(),
              Shape{static_cast<std::int64_t>(std::size(values))}};
    } else {
      auto kept = std::make_shared<const Container>(std::forward<Values>(values));
      ArrayView result = flat(*kept);
      result.owner = std::move(kept);
      return result;
    }
  }

  TENSORD_API void reshape(Shape new_shape);
};

// What an op reads: a number, a tensor, or the caller's own memory.
class TENSORD_API Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): all of these are meant to convert
  template <std::convertible_to<Scalar> Number>
  Operand(Number number) : value_(Scalar(number)) {}
  Operand(const Tensor& tensor);
  Operand(ArrayView array) : value_(std::move(array)) {}
  template <internal::Viewable Values>
  Operand(Values&& values)  // NOLINT(bugprone-forwarding-reference-overload)
      : value_(ArrayView(std::forward<Values>(values))) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct internal::Access;
  std::variant<Scalar, std::shared_ptr<const internal::TensorImpl>, ArrayView> value_;
  std::shared_ptr<shm::GuardState> within_;  // As the tensor's.
};

}  // namespace tensord
