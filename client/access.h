// The one way in and out of the public handles.
#pragma once

#include <tensord/store.h>

#include <span>

#include "core/fail.h"
#include "shm/lock/lock_set.h"

namespace tensord::internal {

using TensorPtr = std::shared_ptr<const TensorImpl>;

struct Access {
  static const TensorPtr& pointer(const Tensor& tensor) {
    if (!tensor.impl_) [[unlikely]]
      fail_invalid("the tensor is undefined: it was never assigned, or was moved from");
    return tensor.impl_;
  }
  static Tensor tensor(TensorImpl impl, std::shared_ptr<shm::GuardState> within = nullptr);
  static const auto& within(const Tensor& tensor) { return tensor.within_; }
  static const auto& within(const Operand& operand) { return operand.within_; }
  static const auto& value(const Operand& operand) { return operand.value_; }
  static StoreImpl& impl(const Store& store) { return *store.impl_; }
  static const BundleImpl& impl(const Bundle& bundle) { return *bundle.impl_; }
  static const std::shared_ptr<StoreImpl>& shared_impl(const Store& store) { return store.impl_; }
  static Store store(std::shared_ptr<StoreImpl> impl) { return Store(std::move(impl)); }
  static Bundle bundle(std::shared_ptr<const BundleImpl> impl) { return Bundle(std::move(impl)); }
  static Channel channel(std::shared_ptr<ChannelImpl> impl) { return Channel(std::move(impl)); }
  static Table table(std::shared_ptr<TableImpl> impl) { return Table(std::move(impl)); }
  static const TableImpl& impl(const Table& table) { return *table.impl_; }
  static const auto& shared_impl(const Table& table) { return table.impl_; }
  static Rows rows(std::shared_ptr<const RowsImpl> impl) { return Rows(std::move(impl)); }
  static const RowsImpl& impl(const Rows& rows) { return *rows.impl_; }
  static StagedBundle staged(std::unique_ptr<Staging> staging);

  // Takes the locks, and begins writing under those that are for it.
  static Guard guard(std::span<shm::LockRequest> requests, Timeout timeout);
  static Guard guard(std::span<const shm::LockRequest> requests,
                     std::shared_ptr<shm::GuardState> state, std::unique_ptr<GuardedWork> gpu_work);
};

}  // namespace tensord::internal
