#include "server/values/running_calls.h"

#include <malloc.h>

#include <algorithm>

#include "core/names.h"
#include "proto/checksum.h"
#include "server/host/log.h"

namespace tensord::server {
namespace {

using namespace std::chrono_literals;

// A client acknowledges what it has read in steps of several MiB, so one that is slow can seem to
// have stalled for seconds. But a call of the library waits for room for only 10 s.
constexpr auto kStall = 8s;       // Before a call gives way to another.
constexpr auto kLongStall = 60s;  // Before it gives way though no call would fail.
constexpr std::uint64_t kSlowestBytesPerSecond = 16 << 20;  // A large message gets more time.

constexpr auto kUnblockTime = 500ms;  // For a call that has been cut off to end.
constexpr auto kRoomInterval = 250ms;
constexpr auto kWatchInterval = 5s;

// A burst of calls takes turns at a limit, but one that finds no call ending is refused.
constexpr auto kTurnoverTime = 2s;

constexpr std::uint64_t kMessageBytes = 256 << 20;
constexpr std::uint64_t kUnparsedBytes = 512 << 20;
constexpr std::uint64_t kAllBuffersBytes = 64 << 20;
constexpr std::size_t kWorkingCalls = 128;  // On one connection, besides those that wait.

// A client sends its calls' messages side by side, and gRPC keeps each until it is whole.
constexpr std::size_t kUploadsPerConnection = 128;
constexpr std::size_t kWaitersPerLock = 16;

std::string_view describe(RunningCall::Waiting::For stall) {
  using enum RunningCall::Waiting::For;
  return stall == kRequest    ? "the client stopped sending"
         : stall == kResponse ? "the client stopped reading"
                              : "the channel was full";
}

}  // namespace

RunningCalls::RunningCalls(ServerState& store, std::size_t most_data_calls,
                           std::size_t most_waiting_calls)
    : store_(store),
      data_calls_(most_data_calls),
      watches_(most_waiting_calls),
      messages_(kMessageBytes, Quota::Largest::kIsExempt),
      unparsed_(kUnparsedBytes),
      buffers_(kAllBuffersBytes),
      uploads_(kUploadsPerConnection),
      lock_waits_(kWaitersPerLock),
      watchdog_(alarm_.start([this] { cut_off_abandoned(); })) {}

// Watches count twice: the registry's limit covers those that wait for a change, and shares it with
// the calls that wait for a name.
std::size_t RunningCalls::most_on_one_connection() const noexcept {
  return data_calls_.limit() + 2 * watches_.limit() + kWorkingCalls;
}

std::size_t RunningCalls::most_at_once() const noexcept { return most_on_one_connection() + 4096; }

bool RunningCalls::cut_off(const Filter& filter, Clock::duration stall, std::string_view why) {
  bool has_cut = false;
  for (RunningCall* const call : calls_) {
    const auto stalled = std::chrono::floor<std::chrono::seconds>(call->stalled_for());
    // To cut off a Lock would be to tear its tensors.
    if (stalled < stall || call->kind_ == CallKind::kLock || call->is_cut_off() || !filter(*call))
      continue;
    const std::string reason =
        str_cat(describe(call->waits_for_), " for ", stalled.count(), " s, and ", why);
    call->log_cut_off(reason);
    call->client_.abort(reason + "; call again");
    call->cut_off_at_ = Clock::now();
    has_cut = true;
  }
  return has_cut;
}

void RunningCalls::reclaim(Quota& quota, Clock::duration stall, std::string_view why) {
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (now < next_reclaim_[&quota]) return;  // Thousands of calls may be asking.
  next_reclaim_[&quota] = now + kRoomInterval;
  const auto has_share = [&](const RunningCall& call) { return call.has_share_of(quota); };
  if (cut_off(has_share, stall, why)) quota.expect_change();

  // Those that are still blocked have a client that does not even read its socket, such as a
  // stopped process. Its connection goes, unless that would revoke a lock.
  std::set<std::string_view> spared;
  for (const RunningCall* const call : calls_) {
    if (call->kind_ == CallKind::kLock) spared.insert(call->client_.connection());
  }
  for (RunningCall* const call : calls_) {
    if (call->cut_off_at_.load() < now - kUnblockTime && call->stalled_for() >= kStall &&
        has_share(*call) && spared.insert(call->client_.connection()).second)
      call->client_.disconnect();
  }
}

// So that memory comes back even if no call asks for it. gRPC may have any part of a request.
void RunningCalls::cut_off_abandoned() {
  const auto keeps_memory = [](const RunningCall& call) {
    return call.waits_for_ == RunningCall::Waiting::For::kRequest || call.keeps_store_memory();
  };
  const MutexLock lock(mutex_);
  cut_off(keeps_memory, kLongStall, "the daemon waits no longer");
  is_watching_ = !calls_.empty();
  if (is_watching_) alarm_.ring_by(Clock::now() + kWatchInterval);
}

RunningCall::Waiting::Waiting(RunningCall& call, For what, std::uint64_t bytes) noexcept
    : call_(call) {
  call.waits_for_ = what;
  call.waits_since_ = Clock::now() + std::chrono::seconds(bytes / kSlowestBytesPerSecond);
}

RunningCall::Waiting::~Waiting() {
  const Clock::time_point since = call_.waits_since_.exchange(Clock::time_point::max());
  if (Clock::now() - kStall < since) return;
  const MutexLock lock(call_.calls_.mutex_);  // Whoever has seen the stall still has it.
}

RunningCall::RunningCall(RunningCalls& calls, std::string_view method, CallKind kind,
                         Client& client, Cancelled cancelled)
    : calls_(calls),
      method_(method),
      kind_(kind),
      client_(client),
      cancelled_(std::move(cancelled)),
      permit_(kind == CallKind::kWatch ? calls.watches_ : calls.data_calls_),
      memory_(calls.messages_),
      buffer_(calls.buffers_) {
  const MutexLock lock(calls.mutex_);
  if (kind != CallKind::kRelease && calls.calls_.size() >= calls.most_at_once()) {
    calls.cut_off([](const RunningCall&) { return true; }, kStall, "too many calls are running");
    fail(ErrorCode::kOutOfMemory, "the limit of ", calls.most_at_once(),
         " calls at once is reached; make fewer, or call again");
  }
  position_ = calls.calls_.insert(calls.calls_.end(), this);
  if (!std::exchange(calls.is_watching_, true)) calls.alarm_.ring_by(Clock::now() + kLongStall);
}

RunningCall::~RunningCall() {
  // malloc would keep the memory for this thread, and the next large call has another.
  if (has_held_much_) malloc_trim(0);
  const MutexLock lock(calls_.mutex_);
  calls_.calls_.erase(position_);
}

void RunningCall::admit() {
  if (kind_ == CallKind::kControl || kind_ == CallKind::kRelease) return;
  if (!await(permit_, 1, kTurnoverTime, "the limit on such calls is reached")) {
    fail(ErrorCode::kOutOfMemory, "the limit of ", permit_.quota().limit(),
         kind_ == CallKind::kWatch
             ? " waiting calls and watches is reached; raise --max-waiting-calls"
             : " calls on values and locks is reached; raise --max-data-calls");
  }
  if (kind_ != CallKind::kUpload) return;
  Turns::Place& place = upload_.emplace(calls_.uploads_, client_.connection());
  while (!place.await_turn(kRoomInterval)) {
    if (cancelled_()) throw Interrupted();
  }
}

void RunningCall::take_locks(shm::LockSet& locks, std::span<shm::LockRequest> requests,
                             Timeout timeout) {
  proto::Checksum asked;
  for (const shm::LockRequest& request : requests) {
    const auto [segment, index] = request.target->key();
    const std::array<std::uint64_t, 3> words = {segment, index, request.mode == shm::Mode::kWrite};
    asked.add({reinterpret_cast<const char*>(words.data()), sizeof words});
  }
  const Deadline deadline(timeout);
  Turns::Place place(calls_.lock_waits_, format_hex(asked.value()));
  if (place.await_turn({})) return locks.take(requests, timeout);
  while (!place.await_turn(deadline.remaining(kRoomInterval)) && !deadline.should_give_up()) {
  }
  locks.take(requests, timeout.is_forever() ? kForever : Timeout(deadline.remaining()));
}

void RunningCall::set_name(std::string_view name) {
  const MutexLock lock(calls_.mutex_);
  name_ = name.substr(0, kMaxNameBytes + 1 + kMaxKeyBytes);
}

void RunningCall::hold_memory(std::uint64_t bytes, std::uint64_t unparsed) {
  if (bytes <= kSmallMessageBytes || kind_ == CallKind::kRelease) bytes = 0;
  if (bytes > kMessageBytes / 2) has_held_much_ = true;
  if (memory_.resize(bytes)) return;
  Quota::Share waiting(calls_.unparsed_);
  if (!waiting.resize(unparsed) ||
      !await(memory_, bytes, kLongStall, "the memory of its messages is wanted")) {
    fail(ErrorCode::kOutOfMemory, "the call needs ", format_bytes(bytes),
         " for its messages, but other calls have reached the limit of ",
         format_bytes(kMessageBytes), "; call again");
  }
}

bool RunningCall::try_hold_buffer(std::uint64_t bytes) {
  if (buffer_.resize(buffer_.amount() + bytes)) return true;
  calls_.reclaim(calls_.buffers_, kLongStall, "its buffers are wanted");
  return false;
}

Clock::duration RunningCall::stalled_for() const noexcept {
  const Clock::time_point now = Clock::now();
  return now - std::min(now, waits_since_.load());
}

void RunningCall::log_cut_off(std::string_view reason) const {
  const shm::Principal peer = client_.principal();
  const std::uint64_t kept = kept_bytes_ + memory_.amount() + buffer_.amount();
  log_line(LogLevel::kWarning, "cut off ", method_, name_.empty() ? "" : " of " + quote(name_),
           " by ", peer.host.empty() ? str_cat("pid ", peer.pid) : printable(peer.host),
           kept == 0 ? "" : ", which had " + format_bytes(kept), ": ", reason);
}

bool RunningCall::await(Quota::Share& share, std::uint64_t amount, Clock::duration longest,
                        std::string_view why) {
  for (Clock::duration wait{}; !share.resize(amount, wait); wait = kRoomInterval) {
    if (cancelled_()) throw Interrupted();
    calls_.reclaim(share.quota(), kStall, why);
    if (Clock::now() - share.quota().changed_at() > longest) return false;
  }
  return true;
}

// There is hope for as long as a call that keeps memory has not moved since the first failure: it
// will be cut off, or has been and is about to let go.
bool RunningCall::make_room(Clock::time_point first_failure) {
  if (Clock::now() > first_failure + kStall + 10 * kUnblockTime) return false;
  // Another program may have filled the tmpfs, which the catalog is the first to notice.
  if (calls_.store_.allocator().reclaimer().empty_pool()) return true;
  {
    const MutexLock lock(calls_.mutex_);
    calls_.cut_off(&RunningCall::keeps_store_memory, kStall, "its memory in the store is wanted");
    if (std::none_of(calls_.calls_.begin(), calls_.calls_.end(), [&](const RunningCall* call) {
          return (call->is_cut_off() || call->waits_since_.load() <= first_failure) &&
                 call->keeps_store_memory();
        }))
      return false;
  }
  std::this_thread::sleep_for(kInterruptInterval);
  if (cancelled_()) throw Interrupted();
  return true;
}

bool RunningCall::has_share_of(const Quota& quota) const noexcept {
  const std::array shares = {&permit_, &memory_, &buffer_};
  return std::any_of(shares.begin(), shares.end(), [&](const Quota::Share* share) {
    return &share->quota() == &quota && share->amount() != 0;
  });
}

bool RunningCall::keeps_store_memory() const {
  if (kept_bytes_ != 0) return true;
  const std::uint64_t revision = kept_revision_;
  if (revision == 0) return false;
  const auto found = calls_.store_.registry().list(name_.substr(0, name_.find(':')), "", 1);
  return found.empty() || found.front().second->record.revision != revision;
}

}  // namespace tensord::server
