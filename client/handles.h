// What is behind the public handles, and the one way in and out of them.
#pragma once

#include <tensord/store.h>

#include <span>
#include <unordered_map>

#include "client/store/store_impl.h"
#include "client/tensor/gpu_data.h"
#include "core/dtypes.h"
#include "core/fail.h"
#include "ops/ops.h"
#include "shm/channel/ring.h"
#include "shm/lock/lock_set.h"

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

  const cuda::Gpu* gpu() const noexcept { return client::gpu_of(segment()); }
  ops::View view() const { return view_in(segment(), storage, layout); }

  // Throws PermissionDenied if the tensor is read-only.
  shm::LockRequest write_request(bool allow_torn = false) const;
  shm::LockRequest read_request(bool allow_torn = false) const {
    return {lock.get(), shm::Mode::kRead, allow_torn};
  }
};

using TensorPtr = std::shared_ptr<const TensorImpl>;

// Immutable.
struct BundleImpl {
  std::shared_ptr<StoreImpl> store;
  std::string name;
  std::uint64_t version = 0;
  std::shared_ptr<const shm::Segment> segment;
  Metadata metadata;
  std::vector<Bundle::Item> items;
  std::unordered_map<std::string_view, std::size_t> positions;  // The keys are those of `items`.
};

struct Staging {
  std::shared_ptr<StoreImpl> store;
  Allocated allocated;
  Contents contents;
  std::optional<std::uint64_t> if_version;
  Bundle members;
  bool committed = false;
};

// Immutable, apart from the ring.
struct ChannelImpl {
  ChannelImpl(std::shared_ptr<StoreImpl> owner, std::string_view given_name, Attached attached);

  std::span<const Tensor> fields_of(std::uint32_t slot) const noexcept {
    return std::span(tensors).subspan(slot * contents.members.size(), contents.members.size());
  }

  std::shared_ptr<StoreImpl> store;
  std::string name;
  std::shared_ptr<const shm::Segment> segment;
  Contents contents;
  std::optional<std::int64_t> rows;  // The first dimension, if all the fields have the same.
  shm::Ring ring;
  std::vector<Tensor> tensors;  // Made once, so that a message allocates nothing.
};

struct Access {
  static const TensorPtr& pointer(const Tensor& tensor) {
    if (!tensor.impl_) [[unlikely]]
      fail_invalid("the tensor is undefined: it was never assigned, or was moved from");
    return tensor.impl_;
  }
  static Tensor tensor(TensorImpl impl) {
    Tensor tensor;
    tensor.impl_ = std::make_shared<const TensorImpl>(std::move(impl));
    return tensor;
  }
  static const auto& value(const Operand& operand) { return operand.value_; }
  static Store store(std::shared_ptr<StoreImpl> impl) { return Store(std::move(impl)); }
  static Bundle bundle(std::shared_ptr<const BundleImpl> impl) { return Bundle(std::move(impl)); }
  static Channel channel(std::shared_ptr<ChannelImpl> impl) { return Channel(std::move(impl)); }
  static StagedBundle staged(std::unique_ptr<Staging> staging) {
    return StagedBundle(std::move(staging));
  }

  // Takes the locks, and begins writing under those that are for it. Writing with allow_torn is a
  // repair, of which there can be one.
  static Guard guard(std::span<shm::LockRequest> requests, Timeout timeout);
};

inline const TensorImpl& impl_of(const Tensor& tensor) { return *Access::pointer(tensor); }

Tensor make_tensor(std::shared_ptr<StoreImpl> store, std::shared_ptr<const shm::Segment> segment,
                   std::string name, Member member);

Bundle make_bundle(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                   Attached attached);

inline Channel make_channel(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                            Attached attached) {
  return Access::channel(std::make_shared<ChannelImpl>(store, name, std::move(attached)));
}

// Refuses another kind, and says how to open that.
void check_kind(const Attached& attached, EntryKind wanted, std::string_view name);

StagedBundle make_staged(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                         const std::vector<MemberSpec>& members, const StageOptions& options,
                         Initial initial);

StagedBundle make_staged(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                         std::span<const std::uint64_t> sizes,
                         const std::vector<PlacedMember>& members, const StageOptions& options,
                         Initial initial);

// What a bundle's member becomes when the caller asks for floats of some dtype.
inline DType converted_dtype(DType dtype, std::optional<DType> floats) {
  return kind_of(dtype) == Kind::kReal ? floats.value_or(dtype) : dtype;
}

inline Layout layout_of(const Placement& placement) {
  return {placement.dtype, placement.shape, placement.strides, placement.offset};
}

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

template <typename Body>
decltype(auto) operation(std::string_view verb, Name subject, const Body& body) {
  return with_context(
      [&] { return subject ? str_cat(verb, " ", quote(*subject)) : std::string(verb); }, body);
}

}  // namespace tensord::internal
