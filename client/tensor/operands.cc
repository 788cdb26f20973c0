#include "client/tensor/operands.h"

#include "client/store/attach.h"
#include "core/dtypes.h"

namespace tensord {

Operand::Operand(const Tensor& tensor)
    : value_(internal::Access::pointer(tensor)), within_(internal::Access::within(tensor)) {}

void ArrayView::reshape(Shape new_shape) {
  check_shape(new_shape, dtype);
  if (numel(new_shape) != shape[0])
    fail_invalid("the shape ", new_shape, " cannot hold ", shape[0], " elements");
  shape = std::move(new_shape);
}

namespace internal {
namespace {

void check_array(const ArrayView& array, const Strides& strides) {
  // The validator knows only ascending strides, and these reach as far.
  Layout reach{array.dtype, array.shape, strides, 0};
  for (std::int64_t& stride : reach.strides) stride = std::abs(std::max(stride, -INT64_MAX));
  check_layout(reach, kMaxBytes);
  if (numel(array.shape) == 0) return;
  const std::size_t alignment = element_size(array.dtype) /
                                (kind_of(array.dtype) == Kind::kComplex && !array.is_cuda ? 2 : 1);
  if (array.data == nullptr || reinterpret_cast<std::uintptr_t>(array.data) % alignment != 0) {
    fail_invalid("the array's address is null, or misaligned for ", array.dtype);
  }
}

}  // namespace

Operands::Operands(const Tensor& destination, bool allow_torn)
    : destination_(&impl_of(destination)) {
  requests_[request_count_++] = write_request(destination, allow_torn);
}

ops::Operand Operands::add(const Operand& operand) {
  const auto& value = Access::value(operand);
  if (const auto* scalar = std::get_if<Scalar>(&value)) return *scalar;
  if (const auto* tensor = std::get_if<TensorPtr>(&value)) {
    const TensorImpl& impl = **tensor;
    requests_.at(request_count_++) = {impl.lock.get(), shm::Mode::kRead, false,
                                      &Access::within(operand)};
    // Overlap is found by address, so a read-only mapping of the same bytes must not hide it.
    const bool same_segment =
        destination_ != nullptr && destination_->segment().id() == impl.segment().id();
    return view_in(same_segment ? destination_->segment() : impl.segment(), impl.storage,
                   impl.layout);
  }
  const auto& array = std::get<ArrayView>(value);
  check_shape(array.shape, array.dtype);
  const Strides& strides = array.strides.empty() ? default_strides_.at(array_count_++) =
                                                       contiguous_strides(array.shape)
                                                 : array.strides;
  check_array(array, strides);
  auto* data = static_cast<std::byte*>(const_cast<void*>(array.data));
  const cuda::Gpu* gpu = nullptr;
  if (array.is_cuda && numel(array.shape) > 0) {
    gpu = &cuda::gpu_holding(data);
    gpu->wait(Deadline(kForever));
    // As above, for another library's view of a read-only handle.
    if (destination_ != nullptr) data = client::address_in(destination_->segment(), data);
  }
  return ops::View{data, array.dtype, array.shape, strides, gpu};
}

ops::View Operands::add_array(const Operand& operand, std::string_view role) {
  const ops::Operand added = add(operand);
  if (const auto* view = std::get_if<ops::View>(&added)) return *view;
  fail_invalid("the ", role, " must be a tensor or an array, not a number");
}

}  // namespace internal
}  // namespace tensord
