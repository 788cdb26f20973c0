// A tensor's description, and access to its elements.
#include <algorithm>

#include "client/bundle/uncleared.h"
#include "client/store/draft.h"
#include "client/tensor/tensor_impl.h"
#include "client/tensor/torn.h"
#include "ops/transfer.h"
#include "shm/lock/guard_state.h"

namespace tensord {

using internal::impl_of;
using internal::TensorImpl;

namespace {

void check_on_host(const TensorImpl& impl, std::string_view verb) {
  if (impl.gpu() == nullptr) return;
  fail_invalid(verb, ": ", impl.lock->label(), " is on ",
               to_string(impl.gpu()->properties().device),
               "; call cpu() first, or pass data() to a kernel");
}

}  // namespace

void internal::check_whole(const Tensor& tensor) {
  const shm::Lockable& target = *impl_of(tensor).lock;
  const shm::StorageLock lock = target.storage_lock();
  // Asking whether a writer lives takes a system call, which our own are spared.
  const shm::SessionId writer = lock.cell().word().owner();
  const bool may_be_dead = writer != 0 && writer != target.segment->liveness().self();
  if (!(may_be_dead ? lock.is_torn() : lock.is_marked_torn())) return;

  const auto has_it = [&](const std::shared_ptr<shm::GuardState>& guard) {
    return guard && guard->is_open() && guard->locks.find(target.key()) != nullptr;
  };
  if (has_it(Access::within(tensor)) || std::ranges::any_of(shm::guards_of_context(), has_it))
    return;
  fail(ErrorCode::kTorn, target.label(),
       " is torn: its writer died or was interrupted; overwrite all of it with copy_, fill_ or "
       "zero_, take a lock with repair or allow_torn, or call clear_torn");
}

Tensor internal::make_tensor(std::shared_ptr<StoreImpl> store,
                             std::shared_ptr<const shm::Segment> segment, std::string name,
                             Member member) {
  auto lock = shm::Lockable::make(std::move(segment), member.storage, std::move(name));
  return Access::tensor(
      {std::move(store), std::move(lock), member.storage, std::move(member.layout)});
}

Tensor internal::make_unnamed(const std::shared_ptr<StoreImpl>& store, Layout layout,
                              const Place& place, Initial initial) {
  Outline outline{EntryKind::kTensor};
  outline.add("", std::move(layout.shape), layout.dtype);
  return Draft(store, kUnnamed, std::move(outline), place, initial).tensor();
}

Tensor internal::uncleared_bytes(const Store& store, std::int64_t size) {
  return make_unnamed(Access::shared_impl(store), {DType::kUInt8, {size}, {}}, {},
                      Initial::kAnything);
}

const std::string& Tensor::name() const& { return impl_of(*this).lock->name; }
DType Tensor::dtype() const { return impl_of(*this).layout.dtype; }
const Shape& Tensor::shape() const& { return impl_of(*this).layout.shape; }
const Strides& Tensor::stride() const& { return impl_of(*this).layout.strides; }
std::int64_t Tensor::size(std::int64_t dim) const { return shape()[wrap_dim(dim, shape().size())]; }
std::int64_t Tensor::stride(std::int64_t dim) const& {
  return stride()[wrap_dim(dim, shape().size())];
}
std::int64_t Tensor::dim() const { return std::ssize(shape()); }
std::int64_t Tensor::numel() const { return tensord::numel(shape()); }
std::uint64_t Tensor::nbytes() const { return tensord::nbytes(impl_of(*this).layout); }
std::int64_t Tensor::storage_offset() const { return impl_of(*this).layout.offset; }
bool Tensor::is_contiguous() const { return tensord::is_contiguous(shape(), stride()); }
bool Tensor::is_shared() const { return impl_of(*this).segment().home() != shm::Home::kMessage; }
bool Tensor::readonly() const { return impl_of(*this).readonly(); }
bool Tensor::atomic() const { return impl_of(*this).segment().is_atomic(); }

void* Tensor::data_ptr() const& {
  const TensorImpl& impl = impl_of(*this);
  if (impl.gpu() != nullptr) impl.gpu()->check_usable();
  return impl.view().data;
}

Store Tensor::store() const { return internal::Access::store(impl_of(*this).store); }

Device Tensor::device() const {
  const cuda::Gpu* const gpu = impl_of(*this).gpu();
  return gpu != nullptr ? gpu->properties().device : Device();
}

bool Tensor::shares_storage(const Tensor& other) const {
  return impl_of(*this).storage_id() == impl_of(other).storage_id();
}

void* Tensor::checked_data(DType dtype, bool for_writing) const {
  const TensorImpl& impl = impl_of(*this);
  if (dtype != impl.layout.dtype) {
    fail_invalid(impl.lock->label(), " is ", impl.layout.dtype, " but was accessed as ", dtype);
  }
  if (for_writing && impl.readonly()) {
    fail(ErrorCode::kPermissionDenied, impl.lock->label(),
         " was opened read-only; ask for const elements");
  }
  internal::check_whole(*this);
  return data_ptr();
}

std::size_t Tensor::contiguous_count() const {
  check_on_host(impl_of(*this), "span");
  if (!is_contiguous()) {
    fail_invalid("span: this view of ", impl_->lock->label(),
                 " is not contiguous; use at(), or contiguous() for a copy");
  }
  return static_cast<std::size_t>(numel());
}

std::int64_t Tensor::element_offset(const std::vector<std::int64_t>& index) const {
  check_on_host(impl_of(*this), "at");
  const Layout& layout = impl_->layout;
  bool inside = index.size() == layout.shape.size();
  std::int64_t offset = 0;
  for (std::size_t d = 0; inside && d < index.size(); ++d) {
    inside = index[d] >= -layout.shape[d] && index[d] < layout.shape[d];
    if (inside)
      offset += (index[d] < 0 ? index[d] + layout.shape[d] : index[d]) * layout.strides[d];
  }
  if (!inside) fail_invalid("at: the index ", index, " is outside the shape ", layout.shape);
  return offset;
}

void Tensor::check_accessor(std::size_t rank) const {
  check_on_host(impl_of(*this), "accessor");
  if (shape().size() != rank) {
    fail_invalid("accessor: ", impl_->lock->label(), " has the shape ", shape(), ", so N must be ",
                 dim(), ", not ", rank);
  }
}

void Tensor::check_one_element() const {
  if (numel() != 1)
    fail_invalid("item: ", impl_->lock->label(), " has ", numel(), " elements, not one");
}

Scalar Tensor::item() const {
  check_one_element();
  const shm::LockSet lock = internal::lock_for_reading(*this);
  return ops::read_scalar(impl_->view());
}

void Tensor::copy_out(void* to, DType dtype) const {
  const Layout layout = contiguous_layout(shape(), dtype);
  const shm::LockSet lock = internal::lock_for_reading(*this);
  ops::copy({ops::view_of(static_cast<std::byte*>(to), layout)}, impl_->view());
}

}  // namespace tensord
