// Optional: tensors as Eigen's matrices, and Eigen's as operands, without a copy. It needs
// Eigen 3.4.
#pragma once

#include <tensord/error.h>
#include <tensord/tensor.h>

#include <Eigen/Core>

namespace tensord {
namespace internal {

// Our element type for one of Eigen's.
template <typename T>
using ElementFor =
    std::conditional_t<std::is_same_v<T, Eigen::half>, Float16,
                       std::conditional_t<std::is_same_v<T, Eigen::bfloat16>, BFloat16, T>>;

// Eigen copies a map, with its stride, into each block and expression that is made of it. So a
// stride that holds the tensor keeps all of those valid.
template <int kInner>
class HoldingStride : public Eigen::Stride<Eigen::Dynamic, kInner> {
 public:
  HoldingStride(Eigen::Index outer, Eigen::Index inner, const Tensor& tensor)
      : Eigen::Stride<Eigen::Dynamic, kInner>(outer, inner),
        tensor_(std::make_shared<const Tensor>(tensor)) {}

 private:
  std::shared_ptr<const Tensor> tensor_;
};

[[noreturn]] inline void refuse_for_eigen(const Tensor& tensor, const std::string& why) {
  std::string shape;
  for (const std::int64_t size : tensor.shape())
    shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  throw Error(ErrorCode::kInvalidArgument, "to_eigen: the tensor of shape [" + shape + "] " + why);
}

template <typename Derived>
void takes_dense(const Eigen::DenseBase<Derived>& values);

template <typename T>
concept EigenDense = requires(const T& values) {
  internal::takes_dense(values);
};

}  // namespace internal

// What to_eigen() returns. It keeps the memory, as do the blocks and expressions made of it. An
// Eigen::Ref does not.
template <typename Matrix, int kInnerStride = Eigen::Dynamic>
using EigenMap = Eigen::Map<Matrix, Eigen::Unaligned, internal::HoldingStride<kInnerStride>>;

// A tensor of two dimensions as any Matrix or Array, or of one as a vector. `m(i, j)` is the
// tensor's `[i][j]`, whatever the strides and the type's order. It is direct access, as data() is:
// it takes no lock, and a read-only tensor needs a const Matrix.
//
// Eigen uses vector instructions only if kInnerStride is 1, which the tensor must then have: for a
// contiguous one, take a vector or a RowMajor type.
template <typename Matrix, int kInnerStride = Eigen::Dynamic>
EigenMap<Matrix, kInnerStride> to_eigen(const Tensor& tensor) {
  static_assert(kInnerStride == Eigen::Dynamic || kInnerStride == 1,
                "tensord: the inner stride is Eigen::Dynamic or 1");
  using Value = typename Matrix::Scalar;
  using Element = internal::ElementFor<Value>;
  constexpr bool kIsConst = std::is_const_v<Matrix>;

  if (tensor.device().is_cuda())
    internal::refuse_for_eigen(tensor, "is on a GPU; call cpu() first");
  const bool is_vector = Matrix::IsVectorAtCompileTime && tensor.dim() == 1;
  if (!is_vector && tensor.dim() != 2)
    internal::refuse_for_eigen(tensor, "needs two dimensions, or one for a vector type");
  const Tensor matrix =
      is_vector ? tensor.unsqueeze(Matrix::ColsAtCompileTime == 1 ? 1 : 0) : tensor;
  const auto fits = [](std::int64_t size, int fixed, int most) {
    return (fixed == Eigen::Dynamic || size == fixed) && (most == Eigen::Dynamic || size <= most);
  };
  if (!fits(matrix.size(0), Matrix::RowsAtCompileTime, Matrix::MaxRowsAtCompileTime) ||
      !fits(matrix.size(1), Matrix::ColsAtCompileTime, Matrix::MaxColsAtCompileTime))
    internal::refuse_for_eigen(tensor, "does not have the type's fixed size");

  // A dimension that is never stepped along may have any stride, but Eigen has rules for it.
  constexpr int kInnerDim = Matrix::IsRowMajor ? 1 : 0;
  const std::int64_t inner_size = matrix.size(kInnerDim);
  const std::int64_t inner = inner_size > 1 && matrix.numel() > 0 ? matrix.stride(kInnerDim) : 1;
  const std::int64_t outer =
      matrix.size(1 - kInnerDim) > 1 ? matrix.stride(1 - kInnerDim) : inner * inner_size;
  if (kInnerStride == 1 && inner != 1) {
    internal::refuse_for_eigen(tensor, "has an inner stride of " + std::to_string(inner) +
                                           "; take the other storage order, or leave out the 1");
  }
  auto* const data = matrix.data<std::conditional_t<kIsConst, const Element, Element>>();
  return {reinterpret_cast<std::conditional_t<kIsConst, const Value, Value>*>(data),
          matrix.size(0),
          matrix.size(1),
          {outer, inner, matrix}};
}

// Any dense matrix, array, block or map, for an op, put() or publish() to read in place. A type
// that is a vector has one dimension, and any other has two. A temporary is kept, and an expression
// that has no memory is evaluated. Operands convert by themselves: `t[0].copy_(m.row(0))`.
template <internal::EigenDense Dense>
ArrayView from_eigen(Dense&& values) {
  using Type = std::remove_cvref_t<Dense>;
  // In Eigen 3.4 an indexed view has the flag, but no data().
  if constexpr ((Type::Flags & Eigen::DirectAccessBit) == 0 || !requires { values.data(); }) {
    return from_eigen(typename Type::PlainObject(values));
  } else if constexpr (!std::is_lvalue_reference_v<Dense>) {
    auto kept = std::make_shared<const Type>(std::forward<Dense>(values));
    ArrayView view = from_eigen(*kept);
    view.owner = std::move(kept);
    return view;
  } else {
    constexpr DType kDType = dtype_of<internal::ElementFor<typename Type::Scalar>>();
    if constexpr (Type::IsVectorAtCompileTime) {
      return {values.data(), kDType, {values.size()}, {values.innerStride()}};
    } else {
      return {values.data(),
              kDType,
              {values.rows(), values.cols()},
              {values.rowStride(), values.colStride()}};
    }
  }
}

template <internal::EigenDense Dense>
struct ArrayAdapter<Dense> {
  template <typename Values>
  static ArrayView view(Values&& values) {
    return from_eigen(std::forward<Values>(values));
  }
};

}  // namespace tensord
