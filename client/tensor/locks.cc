// Guards, and the locks and versions of tensors and bundles.
#include <tensord/settings.h>

#include <exception>
#include <new>

#include "client/tensor/tensor_impl.h"
#include "shm/lock/storage_lock.h"

namespace tensord {

using internal::Access;
using internal::impl_of;

namespace {

shm::StorageLock slot_of(const shm::Lockable& target) { return {*target.segment, target.index}; }

Guard lock_one(shm::LockRequest request, Timeout timeout) {
  return Access::guard(std::span(&request, 1), timeout);
}

}  // namespace

struct Guard::State {
  shm::LockSet locks;
  shm::LockCell* repairing = nullptr;  // Mapped for as long as the locks are held.
  int exceptions = 0;                  // In flight when the repair began.
  std::unique_ptr<client::GuardedWork> gpu_work;
};

Guard::Guard() noexcept {
  static_assert(sizeof(State) <= sizeof state_ && alignof(State) <= alignof(void*));
  new (state_.data()) State;
}

Guard::Guard(Guard&& other) noexcept { new (state_.data()) State(std::move(other.state())); }

Guard& Guard::operator=(Guard&& other) noexcept {
  if (this != &other) {
    release();
    state() = std::move(other.state());
  }
  return *this;
}

Guard::~Guard() {
  release();
  state().~State();
}

Guard::State& Guard::state() noexcept {
  return *std::launder(reinterpret_cast<State*>(state_.data()));
}

void Guard::release() noexcept {
  State& held = state();
  if (held.gpu_work) [[unlikely]] {
    if (held.locks.is_held() && !held.gpu_work->finish()) held.repairing = nullptr;
    held.gpu_work.reset();
  }
  if (held.repairing != nullptr) [[unlikely]] {
    if (held.locks.is_held() && std::uncaught_exceptions() <= held.exceptions)
      shm::clear_torn(*held.repairing);
    held.repairing = nullptr;
  }
  held.locks.release();
}

void Guard::abandon() noexcept {
  state().repairing = nullptr;
  release();
}

Guard Access::guard(std::span<shm::LockRequest> requests, Timeout timeout) {
  Guard guard;
  Guard::State& state = guard.state();
  const auto is_on_gpu = [](const shm::LockRequest& r) {
    return r.target->segment->external() != nullptr;
  };
  std::unique_ptr<client::GuardedWork> gpu_work;
  if (std::any_of(requests.begin(), requests.end(), is_on_gpu)) [[unlikely]]
    gpu_work = std::make_unique<client::GuardedWork>(requests);
  state.locks.take(requests, timeout);
  state.gpu_work = std::move(gpu_work);
  for (const shm::LockRequest& request : requests) {
    if (request.mode != shm::Mode::kWrite) continue;
    shm::begin_writing(*request.target);
    if (!request.allow_torn) continue;
    state.repairing = &request.target->segment->cell(request.target->index);
    state.exceptions = std::uncaught_exceptions();
  }
  return guard;
}

shm::LockRequest internal::TensorImpl::write_request(bool allow_torn) const {
  if (readonly()) [[unlikely]] {
    fail(ErrorCode::kPermissionDenied, lock->label(),
         " was opened read-only; open it with readonly set to false");
  }
  return {lock.get(), shm::Mode::kWrite, allow_torn};
}

Guard Tensor::read(Timeout timeout) const {
  return lock_one(impl_of(*this).read_request(), timeout);
}

Guard Tensor::read(const ReadOptions& options) const {
  return lock_one(impl_of(*this).read_request(options.allow_torn), options.timeout);
}

Guard Tensor::write(Timeout timeout) const {
  return lock_one(impl_of(*this).write_request(), timeout);
}

Guard Tensor::write(const WriteOptions& options) const {
  return lock_one(impl_of(*this).write_request(options.repair), options.timeout);
}

std::uint64_t Tensor::version() const { return slot_of(*impl_of(*this).lock).version(); }

std::uint64_t Tensor::wait(std::uint64_t newer_than, Timeout timeout) const {
  return shm::wait_for_version(*impl_of(*this).lock, newer_than, timeout);
}

bool Tensor::torn() const { return slot_of(*impl_of(*this).lock).is_torn(); }

void Tensor::clear_torn() const {
  const shm::LockRequest request = impl_of(*this).write_request(true);
  if (torn()) lock_one(request, kForever).release();
}

Guard lock(const std::vector<Tensor>& read, const std::vector<Tensor>& write, Timeout timeout) {
  std::vector<shm::LockRequest> requests;
  requests.reserve(read.size() + write.size());
  for (const Tensor& tensor : read) requests.push_back(impl_of(tensor).read_request());
  for (const Tensor& tensor : write) requests.push_back(impl_of(tensor).write_request());
  return Access::guard(requests, timeout);
}

void set_nested_lock_timeout(Timeout timeout) noexcept { shm::set_nested_lock_timeout(timeout); }

}  // namespace tensord
