#include "server/values/data_call.h"

#include <algorithm>

#include "core/fail.h"
#include "os/crash_point.h"

namespace tensord::server {
namespace {

// For a lock that is taken while others are held, in any order.
constexpr std::chrono::nanoseconds kNestedWait = std::chrono::seconds(10);

constexpr std::uint64_t kLargestOwnBuffer = 4 << 20;

}  // namespace

void DataCall::use_names_of(const std::string& token) {
  if (!token.empty()) attachments.set_bindings(call_.held_locks.find(token)->bindings());
}

std::span<std::byte> DataCall::buffer(std::uint64_t bytes) {
  if (bytes <= kSmallMessageBytes ||
      (bytes <= kLargestOwnBuffer && call_.running.try_hold_buffer(bytes)))
    return own_buffer_ = std::vector<std::byte>(bytes);
  const std::span<std::byte> stored = attachments.buffer(bytes);
  call_.running.keep_bytes(bytes);
  return stored;
}

std::span<std::byte> DataCall::await_buffer(std::uint64_t bytes) {
  if (bytes > kLargestOwnBuffer) return call_.running.with_room([&] { return buffer(bytes); });
  try {
    return buffer(bytes);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kOutOfMemory) throw;
  }
  call_.running.hold_memory(call_.running.held_memory() + bytes);
  return own_buffer_ = std::vector<std::byte>(bytes);
}

void DataCall::lock(std::vector<shm::LockRequest> requests, const std::string& token) {
  attachments.set_bindings({});  // Status would count what they keep as still having its name.
  const Timeout timeout = call_.client.time_left();
  if (token.empty()) {
    call_.running.take_locks(locks_, requests, timeout);
  } else {
    held_ = call_.held_locks.find(token);
    turn_ = held_->take_turn();
    const shm::Lockable& first = *requests.front().target;
    const std::optional<shm::Mode> held = held_->mode_of(first);
    if (!held) fail_invalid("the lock token does not cover ", first.label());
    if (*held < requests.front().mode)
      fail(ErrorCode::kPermissionDenied, "the lock token holds ", first.label(),
           " only for reading");
    for (shm::LockRequest& request : requests) request.within = &held_->guard();
    locks_.take(requests, Deadline(timeout).remaining(kNestedWait));
  }
  locks_.keep_mapped(nullptr);
  attachments.check_intact();
}

void DataCall::unlock() noexcept {
  locks_.release();
  turn_ = {};
}

bool DataCall::is_in_the_way() const {
  return (held_ && held_->is_awaited()) || locks_.is_awaited();
}

std::uint64_t DataCall::version(const Target& target) const {
  return target.storage_lock().version() + (held_ && held_->was_changed(*target.lock) ? 1 : 0);
}

std::uint64_t DataCall::change(const Target& target, std::optional<std::uint64_t> if_version,
                               const std::function<void(const ops::Destination&)>& body) {
  attachments.check_current(target);
  std::uint64_t result = version(target);
  if (if_version && *if_version != result)
    fail(ErrorCode::kConflict, target.lock->label(), " is at version ", result, " but version ",
         *if_version, " was expected");
  if (is_interrupted()) throw Interrupted();
  shm::WriteScope(locks_).run(*target.lock, [&](const auto& begin, ops::Journal* journal) {
    const auto begin_once = [&] {
      begin();
      result = target.storage_lock().version() + 1;
      if (held_) held_->note_change(*target.lock);
    };
    with_context([&] { return target.lock->label(); },
                 [&] {
                   body({target.view(), begin_once, journal});
                 });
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

void check_data(const Layout& layout, std::span<const std::byte> bytes) {
  if (bytes.size() != nbytes(layout)) {
    fail_invalid("the data has ", bytes.size(), " bytes but ", layout.dtype, " of shape ",
                 layout.shape, " has ", nbytes(layout));
  }
  check_values(layout.dtype, bytes);
}

}  // namespace tensord::server
