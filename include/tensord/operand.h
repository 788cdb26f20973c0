#pragma once

#include <tensord/dtype.h>
#include <tensord/export.h>
#include <tensord/scalar.h>
#include <tensord/shape.h>

#include <concepts>
#include <iterator>
#include <memory>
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
concept Contiguous = requires(const T& values) {
  { *std::data(values) } -> std::convertible_to<std::complex<double>>;
  std::size(values);
}
|| requires(const T& values) { std::data(values)->bits(); };
}  // namespace internal

// Elements in the caller's own memory, which must outlive the call that reads them.
struct ArrayView {
  // `data` is the element at index 0, aligned for the dtype. Strides count elements, may be zero or
  // negative, and are row-major if left out.
  ArrayView(const void* data, DType dtype, Shape shape, Strides strides = {})
      : data(data), dtype(dtype), shape(std::move(shape)), strides(std::move(strides)) {}

  // A vector, array or span, as one dimension or row-major in a shape with as many elements.
  template <internal::Contiguous Values>
  explicit ArrayView(const Values& values)
      : ArrayView(values, Shape{static_cast<std::int64_t>(std::size(values))}) {}
  template <internal::Contiguous Values>
  ArrayView(const Values& values, Shape shape)
      : ArrayView(std::data(values),
                  dtype_of<std::remove_reference_t<decltype(*std::data(values))>>(),
                  std::move(shape)) {
    check_count(std::size(values));
  }

  const void* data;
  DType dtype;
  Shape shape;
  Strides strides;
  bool is_cuda = false;  // `data` is in a GPU's memory.

 private:
  TENSORD_API void check_count(std::size_t count) const;
};

// What an op reads: a number, a tensor, or the caller's own memory.
class TENSORD_API Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): all of these are meant to convert
  template <std::convertible_to<Scalar> Number>
  Operand(Number number) : value_(Scalar(number)) {}
  Operand(const Tensor& tensor);
  Operand(ArrayView array) : value_(std::move(array)) {}
  template <internal::Contiguous Values>
  Operand(const Values& values) : value_(ArrayView(values)) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct internal::Access;
  std::variant<Scalar, std::shared_ptr<const internal::TensorImpl>, ArrayView> value_;
  std::shared_ptr<shm::GuardState> within_;  // As the tensor's.
};

}  // namespace tensord
