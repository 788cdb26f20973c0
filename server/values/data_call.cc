#include "server/values/data_call.h"

#include <algorithm>

#include "core/fail.h"
#include "os/crash_point.h"

namespace tensord::server {
namespace {

// For a lock that is taken while others are held, in any order.
constexpr std::chrono::nanoseconds kNestedWait = std::chrono::seconds(10);

}  // namespace

void DataCall::lock(std::vector<shm::LockRequest> requests, const std::string& token) {
  Timeout timeout = call_.time_left();
  if (!token.empty()) {
    held_ = call_.held_locks.find(token);
    turn_ = held_->take_turn();
    const shm::LockRequest& first = requests.front();
    const HeldLock::Slot* const slot = held_->find(first.target->key());
    if (slot == nullptr)
      fail_invalid("the lock token does not cover ", first.target->label(),
                   ", or that name has been rebound since");
    if (first.mode == shm::Mode::kWrite && slot->mode == shm::Mode::kRead)
      fail(ErrorCode::kPermissionDenied, "the lock token holds ", first.target->label(),
           " only for reading");
    std::erase_if(requests, [this](const shm::LockRequest& request) {
      return held_->find(request.target->key()) != nullptr;
    });
    timeout = Deadline(timeout).remaining(kNestedWait);
  }
  requests_ = std::move(requests);
  locks_.take(requests_, timeout);
  attachments.check_intact();
}

void DataCall::unlock() noexcept {
  locks_.release();
  turn_ = {};
}

bool DataCall::is_in_the_way() const {
  return (held_ && held_->is_awaited()) ||
         std::any_of(requests_.begin(), requests_.end(), [](const shm::LockRequest& request) {
           return request.target->segment->cell(request.target->index).writer.load() >>
                      shm::kOwnerShift !=
                  0;
         });
}

std::uint64_t DataCall::version(const Target& target) const {
  const HeldLock::Slot* const slot = held_ ? held_->find(target.lock->key()) : nullptr;
  return target.storage_lock().version() + (slot != nullptr && slot->was_changed ? 1 : 0);
}

std::uint64_t DataCall::change(const Target& target, bool repairs,
                               std::optional<std::uint64_t> if_version,
                               const std::function<void(const ops::Destination&)>& body) {
  attachments.check_current(target);
  std::uint64_t result = version(target);
  if (if_version && *if_version != result)
    fail(ErrorCode::kConflict, target.lock->label(), " is at version ", result, " but version ",
         *if_version, " was expected");
  if (is_interrupted()) throw Interrupted();
  shm::change(*target.lock, repairs, [&](const auto& begin) {
    const auto begin_once = [&] {
      begin();
      result = target.storage_lock().version() + 1;
      if (held_) held_->find(target.lock->key())->was_changed = true;
    };
    with_context([&] { return target.lock->label(); }, [&] { body({target.view(), begin_once}); });
    crash_point("values are written");
    attachments.check_intact();
  });
  return result;
}

bool DataCall::should_stop() noexcept {
  return call_.cancelled() || (held_ && held_->is_revoked());
}

void check_values(DType dtype, std::span<const std::byte> bytes) {
  if (dtype == DType::kBool &&
      std::any_of(bytes.begin(), bytes.end(), [](std::byte b) { return b > std::byte{1}; }))
    fail_invalid("each byte of bool data must be 0 or 1");
}

}  // namespace tensord::server
