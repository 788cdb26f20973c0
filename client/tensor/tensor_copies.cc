// The operations that make a new, unnamed tensor. Each allocates before it locks, so that no lock
// is held across a call to the daemon.
#include "client/tensor/operands.h"
#include "core/dtypes.h"
#include "ops/fit.h"

namespace tensord {

using internal::impl_of;
using internal::Initial;
using internal::operation;
using internal::TensorImpl;
using internal::TensorPtr;

namespace {

Tensor uninitialized(const TensorImpl& beside, Shape shape, DType dtype, const Device& device) {
  return make_unnamed(beside.store, contiguous_layout(std::move(shape), dtype), {device},
                      Initial::kAnything);
}

Tensor converted(const Tensor& source, std::string_view verb, const Device& device, DType dtype) {
  const TensorImpl& impl = impl_of(source);
  return operation(verb, impl, [&] {
    Tensor result = uninitialized(impl, impl.layout.shape, dtype, device);
    const shm::LockSet lock = internal::lock_for_reading(source);
    ops::copy({impl_of(result).view()}, impl.view());
    return result;
  });
}

Dims shape_of(const ops::Operand& operand) {
  const auto* const view = std::get_if<ops::View>(&operand);
  return view != nullptr ? view->shape : Dims();
}

// A GPU if either operand is on one.
Device device_for(const ops::Operand& a, const ops::Operand& b) {
  for (const ops::View* view : {std::get_if<ops::View>(&a), std::get_if<ops::View>(&b)}) {
    if (view != nullptr && view->accelerator != nullptr) return internal::device_of(*view);
  }
  return {};
}

Tensor compute(ops::Arithmetic op, std::string_view verb, const Operand& a, const Operand& b) {
  const auto* tensor = std::get_if<TensorPtr>(&internal::Access::value(a));
  if (tensor == nullptr) tensor = std::get_if<TensorPtr>(&internal::Access::value(b));
  if (tensor == nullptr) fail_invalid(verb, ": one operand must be a tensor");
  return operation(verb, **tensor, [&] {
    internal::Operands operands;
    const ops::Operand x = operands.add(a);
    const ops::Operand y = operands.add(b);
    Tensor result = uninitialized(**tensor, broadcast_shapes(shape_of(x), shape_of(y)),
                                  ops::result_dtype(op, x, y), device_for(x, y));
    const shm::LockSet locks = operands.lock();
    ops::compute(op, impl_of(result).view(), x, y);
    return result;
  });
}

}  // namespace

Tensor Tensor::clone() const { return converted(*this, "clone", device(), dtype()); }

Tensor Tensor::contiguous() const {
  return is_contiguous() ? *this : converted(*this, "contiguous", device(), dtype());
}

Tensor Tensor::to(DType dtype) const { return to(device(), dtype); }

Tensor Tensor::to(const Device& device) const { return to(device, dtype()); }

Tensor Tensor::to(const Device& device, DType dtype) const {
  return device == this->device() && dtype == this->dtype() ? *this
                                                            : converted(*this, "to", device, dtype);
}

Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim) {
  return with_context("cat", [&] {
    if (tensors.empty()) fail_invalid("there are no tensors");
    // As in PyTorch, a tensor of shape [0] goes with any shape, and counts only for the dtype.
    std::vector<Tensor> parts;
    parts.reserve(tensors.size());
    DType dtype = tensors[0].dtype();
    for (const Tensor& tensor : tensors) {
      dtype = promote_types(dtype, tensor.dtype());
      if (tensor.dim() != 1 || tensor.numel() != 0) parts.push_back(tensor);
    }
    if (parts.empty()) return uninitialized(impl_of(tensors[0]), {0}, dtype, tensors[0].device());

    Shape shape = parts[0].shape();
    const std::size_t d = wrap_dim(dim, shape.size());
    std::int64_t total = 0;
    for (const Tensor& part : parts) {
      if (part.shape().size() == shape.size()) shape[d] = part.shape()[d];
      if (part.shape() != shape) {
        fail_invalid("the shapes ", parts[0].shape(), " and ", part.shape(),
                     " differ outside dimension ", dim);
      }
      if (__builtin_add_overflow(total, shape[d], &total)) fail_invalid("the size overflows");
    }
    shape[d] = total;
    Tensor result = uninitialized(impl_of(tensors[0]), shape, dtype, parts[0].device());
    std::vector<shm::LockRequest> requests;
    requests.reserve(parts.size());
    for (const Tensor& part : parts) requests.push_back(internal::read_request(part));
    const shm::LockSet locks = internal::lock_for_op(requests);
    for (ops::View to = impl_of(result).view(); const Tensor& part : parts) {
      const ops::View from = impl_of(part).view();
      ops::check_promotes(from, dtype);
      to.shape = from.shape;
      ops::copy({to}, from);
      if (part.numel() == 0) continue;  // Its strides may lead beyond the storage.
      to.data += from.shape[d] * to.strides[d] * static_cast<std::int64_t>(element_size(dtype));
    }
    return result;
  });
}

Tensor add(const Operand& a, const Operand& b) {
  return compute(ops::Arithmetic::kAdd, "add", a, b);
}
Tensor sub(const Operand& a, const Operand& b) {
  return compute(ops::Arithmetic::kSub, "sub", a, b);
}
Tensor mul(const Operand& a, const Operand& b) {
  return compute(ops::Arithmetic::kMul, "mul", a, b);
}
Tensor div(const Operand& a, const Operand& b) {
  return compute(ops::Arithmetic::kDiv, "div", a, b);
}

}  // namespace tensord
