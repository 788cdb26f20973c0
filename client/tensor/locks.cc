// Guards, and the locks and versions of tensors.
#include <tensord/pending_lock.h>
#include <tensord/settings.h>

#include <algorithm>
#include <exception>

#include "client/tensor/lock_again.h"
#include "client/tensor/tensor_impl.h"
#include "shm/lock/guard_state.h"
#include "shm/lock/lock_wait.h"

namespace tensord {

using internal::Access;
using internal::GuardedWork;
using internal::impl_of;
using internal::read_request;
using internal::write_request;

namespace {

constexpr std::string_view kIsPickledCopy =
    " is a read-only copy that pickle made; pickle x.reference() to share the tensor, or clone() "
    "this one";

template <shm::Mode kMode>
bool try_shortcut(const Tensor& tensor, std::shared_ptr<shm::GuardState>& state) {
  const internal::TensorImpl& impl = impl_of(tensor);
  return !Access::within(tensor) && impl.segment().external() == nullptr &&
         (kMode == shm::Mode::kRead || (!impl.readonly() && !impl.segment().is_atomic())) &&
         shm::try_reopen_guard<kMode>(*impl.lock, state);
}

[[gnu::noinline]] Guard lock_one(const Tensor& tensor, shm::Mode mode, bool allow_torn,
                                 Timeout timeout) {
  shm::LockRequest request = mode == shm::Mode::kWrite ? write_request(tensor, allow_torn)
                                                       : read_request(tensor, allow_torn);
  return Access::guard(std::span(&request, 1), timeout);
}

std::vector<shm::LockRequest> requests_for(const std::vector<Tensor>& read,
                                           const std::vector<Tensor>& write, bool allow_torn) {
  std::vector<shm::LockRequest> requests;
  requests.reserve(read.size() + write.size());
  for (const Tensor& tensor : read) requests.push_back(read_request(tensor, allow_torn));
  for (const Tensor& tensor : write) requests.push_back(write_request(tensor, allow_torn));
  return requests;
}

// Null unless one of the tensors is on a GPU.
std::unique_ptr<GuardedWork> begin_gpu_work(std::span<const shm::LockRequest> requests,
                                            Timeout& timeout) {
  if (!internal::is_any_on_gpu(requests)) [[likely]]
    return nullptr;
  return std::make_unique<GuardedWork>(requests, timeout);
}

// Whether it matters that an exception is what releases it.
bool can_be_abandoned(const shm::LockRequest& request) noexcept {
  return request.mode == shm::Mode::kWrite &&
         (request.allow_torn || request.target->segment->is_atomic());
}

}  // namespace

Guard::Guard() noexcept = default;
Guard::Guard(Guard&& other) noexcept = default;

Guard& Guard::operator=(Guard&& other) noexcept {
  if (this == &other) return *this;
  release();
  state_ = std::move(other.state_);
  gpu_work_ = std::move(other.gpu_work_);
  exceptions_ = other.exceptions_;
  interruptions_ = other.interruptions_;
  return *this;
}

[[gnu::flatten]] Guard::~Guard() {
  if (state_ && interruptions_in_flight() > interruptions_) [[unlikely]]
    tear();
  release();
}

void Guard::release() noexcept {
  const bool has_failed = exceptions_ >= 0 && std::uncaught_exceptions() > exceptions_;
  close(has_failed ? shm::Ending::kAbandoned : shm::Ending::kComplete);
}

void Guard::abandon() noexcept { close(shm::Ending::kAbandoned); }
void Guard::tear() noexcept { close(shm::Ending::kInterrupted); }

void Guard::close(shm::Ending ending) noexcept {
  if (!state_) return;
  if (gpu_work_) [[unlikely]]
    return GuardedWork::close(std::move(gpu_work_), std::move(state_), ending);
  shm::close_guard(std::move(state_), ending);
}

Guard Access::guard(std::span<const shm::LockRequest> requests,
                    std::shared_ptr<shm::GuardState> state, std::unique_ptr<GuardedWork> gpu_work) {
  Guard guard;
  guard.state_ = std::move(state);
  guard.gpu_work_ = std::move(gpu_work);
  guard.interruptions_ = interruptions_in_flight();
  if (std::any_of(requests.begin(), requests.end(), can_be_abandoned)) [[unlikely]]
    guard.exceptions_ = std::uncaught_exceptions();
  return guard;
}

[[gnu::noinline]] Guard Access::guard(std::span<shm::LockRequest> requests, Timeout timeout) {
  if (!internal::is_any_on_gpu(requests)) [[likely]]
    return guard(requests, shm::open_guard(requests, timeout), nullptr);
  Timeout left = timeout;
  auto gpu_work = std::make_unique<GuardedWork>(requests, left);
  return guard(requests, shm::open_guard(requests, left), std::move(gpu_work));
}

struct PendingLock::Impl {
  Impl(std::vector<Tensor> to_read, std::vector<Tensor> to_write, LockOptions options)
      : read(std::move(to_read)),
        write(std::move(to_write)),
        requests(requests_for(read, write, options.allow_torn)),
        gpu_work(begin_gpu_work(requests, options.timeout)),
        wait(requests, options.timeout) {
    shm::LockSet::sort(requests);
  }

  std::vector<Tensor> read;
  std::vector<Tensor> write;
  std::vector<shm::LockRequest> requests;
  std::unique_ptr<GuardedWork> gpu_work;
  shm::LockWait wait;
  std::shared_ptr<shm::GuardState> state = std::make_shared<shm::GuardState>();
  bool has_tried = false;
};

PendingLock::PendingLock(std::vector<Tensor> read, std::vector<Tensor> write,
                         const LockOptions& options)
    : impl_(std::make_unique<Impl>(std::move(read), std::move(write), options)) {}

PendingLock::PendingLock(PendingLock&& other) noexcept = default;
PendingLock& PendingLock::operator=(PendingLock&& other) noexcept = default;
PendingLock::~PendingLock() = default;

std::optional<Guard> PendingLock::poll() {
  if (!impl_) fail_invalid("poll: this wait has ended");
  shm::LockSet& locks = impl_->state->locks;
  const bool is_taken = std::exchange(impl_->has_tried, true)
                            ? impl_->wait.poll(locks)
                            : locks.try_take(impl_->requests, nullptr) == nullptr;
  if (!is_taken) return std::nullopt;
  const std::unique_ptr<Impl> ended = std::move(impl_);
  shm::open_guard(ended->state, ended->requests);
  return Access::guard(ended->requests, ended->state, std::move(ended->gpu_work));
}

shm::LockRequest internal::write_request(const Tensor& tensor, bool allow_torn) {
  const TensorImpl& impl = impl_of(tensor);
  if (impl.readonly()) [[unlikely]] {
    fail(ErrorCode::kPermissionDenied, impl.lock->label(),
         impl.segment().is_table() ? " is a table's field, whose rows never change; clone() it"
         : impl.segment().home() == shm::Home::kMessage
             ? " is a broadcast's message, which other subscribers read too; clone() it"
         : impl.store->is_private() ? kIsPickledCopy
                                    : " was opened read-only; open it with readonly set to false");
  }
  return {impl.lock.get(), shm::Mode::kWrite, allow_torn, &Access::within(tensor), &impl.layout};
}

[[gnu::flatten]] Guard Tensor::read(Timeout timeout) const {
  Guard guard;
  guard.interruptions_ = interruptions_in_flight();
  if (!try_shortcut<shm::Mode::kRead>(*this, guard.state_)) [[unlikely]]
    guard = lock_one(*this, shm::Mode::kRead, false, timeout);
  return guard;
}

[[gnu::flatten]] Guard Tensor::write(Timeout timeout) const {
  Guard guard;
  guard.interruptions_ = interruptions_in_flight();
  if (!try_shortcut<shm::Mode::kWrite>(*this, guard.state_)) [[unlikely]]
    guard = lock_one(*this, shm::Mode::kWrite, false, timeout);
  return guard;
}

Guard Tensor::read(const ReadOptions& options) const {
  return options.allow_torn ? lock_one(*this, shm::Mode::kRead, true, options.timeout)
                            : read(options.timeout);
}

Guard Tensor::write(const WriteOptions& options) const {
  return options.repair ? lock_one(*this, shm::Mode::kWrite, true, options.timeout)
                        : write(options.timeout);
}

[[gnu::flatten]] bool internal::try_lock_again(LockContext& context, const Tensor& tensor,
                                               bool writes, Guard& empty) {
  const LockContextScope scope(context);
  std::shared_ptr<shm::GuardState> state;
  if (!(writes ? try_shortcut<shm::Mode::kWrite>(tensor, state)
               : try_shortcut<shm::Mode::kRead>(tensor, state)))
    return false;
  empty = Access::guard({}, std::move(state), nullptr);
  return true;
}

Tensor Tensor::under(const Guard& guard) const {
  if (guard.state_) guard.state_->share();
  Tensor handle;
  handle.impl_ = impl_;
  handle.within_ = guard.state_;
  return handle;
}

std::uint64_t Tensor::version() const { return impl_of(*this).lock->storage_lock().version(); }

std::uint64_t Tensor::wait(std::uint64_t newer_than, Timeout timeout) const {
  const internal::TensorImpl& impl = impl_of(*this);
  if (impl.segment().is_table())
    fail_invalid("wait: ", impl.lock->label(),
                 " is a table's field, which never changes; wait on the table");
  if (impl.readonly() && impl.store->is_private())
    fail_invalid("wait: ", impl.lock->label(), kIsPickledCopy);
  return shm::wait_for_version(*impl.lock, newer_than, timeout);
}

bool Tensor::stale() const {
  const shm::Lockable& lock = *impl_of(*this).lock;
  return lock.segment->retired() != 0 || lock.storage_lock().cell().retired.load() != 0;
}

bool Tensor::torn() const { return impl_of(*this).lock->storage_lock().is_torn(); }

void Tensor::clear_torn() const {
  shm::LockRequest request = write_request(*this, true);
  request.layout = nullptr;
  if (torn()) Access::guard(std::span(&request, 1), kForever).release();
}

Guard lock(const std::vector<Tensor>& read, const std::vector<Tensor>& write, Timeout timeout) {
  return lock(read, write, LockOptions{timeout});
}

Guard lock(const std::vector<Tensor>& read, const std::vector<Tensor>& write,
           const LockOptions& options) {
  std::vector<shm::LockRequest> requests = requests_for(read, write, options.allow_torn);
  return Access::guard(requests, options.timeout);
}

void set_nested_lock_timeout(Timeout timeout) noexcept { shm::set_nested_lock_timeout(timeout); }

}  // namespace tensord
