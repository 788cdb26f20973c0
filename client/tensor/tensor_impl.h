// What is behind a Tensor.
#pragma once

#include "client/access.h"
#include "client/store/store_impl.h"
#include "client/tensor/gpu_data.h"
#include "core/dtypes.h"
#include "ops/ops.h"

namespace tensord::internal {

inline ops::View view_in(const shm::Segment& segment, const Storage& storage,
                         const Layout& layout) {
  return ops::view_of(segment.data().data() + storage.byte_offset, layout, client::gpu_of(segment));
}

// Every accelerator that the library knows is a GPU.
inline Device device_of(const ops::View& view) {
  return view.accelerator != nullptr
             ? static_cast<const cuda::Gpu*>(view.accelerator)->properties().device
             : Device();
}

// Immutable.
struct TensorImpl {
  std::shared_ptr<StoreImpl> store;
  std::shared_ptr<const shm::Lockable> lock;  // Keeps the segment mapped.
  Storage storage;
  Layout layout;

  const shm::Segment& segment() const noexcept { return *lock->segment; }
  bool readonly() const noexcept { return segment().access() == MapMode::kReadOnly; }

  // Equal for tensors that share a storage, however each of them maps it.
  std::pair<shm::SegmentId, std::uint32_t> storage_id() const noexcept {
    return {segment().id(), storage.lock_index};
  }

  const cuda::Gpu* gpu() const noexcept { return client::gpu_of(segment()); }
  ops::View view() const { return view_in(segment(), storage, layout); }
};

inline Tensor Access::tensor(TensorImpl impl, std::shared_ptr<shm::GuardState> within) {
  Tensor tensor;
  tensor.impl_ = std::make_shared<const TensorImpl>(std::move(impl));
  tensor.within_ = std::move(within);
  return tensor;
}

inline const TensorImpl& impl_of(const Tensor& tensor) { return *Access::pointer(tensor); }

// The tensor must outlive the request.
inline shm::LockRequest read_request(const Tensor& tensor, bool allow_torn = false) {
  return {impl_of(tensor).lock.get(), shm::Mode::kRead, allow_torn, &Access::within(tensor)};
}

// Likewise. Throws PermissionDenied if the tensor is read-only.
shm::LockRequest write_request(const Tensor& tensor, bool allow_torn = false);

// The read lock, for the length of one op.
inline shm::LockSet lock_for_reading(const Tensor& tensor) {
  shm::LockRequest request = read_request(tensor);
  return lock_for_op(std::span(&request, 1));
}

Tensor make_tensor(std::shared_ptr<StoreImpl> store, std::shared_ptr<const shm::Segment> segment,
                   std::string name, Member member);

// A contiguous tensor that nobody else can see yet, so it needs no lock.
Tensor make_unnamed(const std::shared_ptr<StoreImpl>& store, Layout layout, const Place& place,
                    Initial initial);

// Runs `body`. An error that leaves it begins with the operation and what it was applied to.
template <typename Body>
decltype(auto) operation(std::string_view verb, const TensorImpl& subject, const Body& body) {
  return with_context(
      [&] {
        return subject.lock->name.empty() ? std::string(verb)
                                          : str_cat(verb, " ", quote(subject.lock->name));
      },
      body);
}

}  // namespace tensord::internal
