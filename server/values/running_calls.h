// What the running calls take of the daemon, and what happens to those whose clients stall.
//
// A call takes a thread, memory of the daemon's own for its messages, and perhaps memory of the
// store. Each of these is bounded. A call has *stalled* while it waits for its client to take or
// send one message. That harms nobody until another call wants what it keeps: it is then *cut off*,
// which ends it with an error and a line in the log. After a minute, one that keeps much is cut off
// even so.
#pragma once

#include <list>
#include <map>

#include "core/fail.h"
#include "server/memory/alarm.h"
#include "server/state.h"
#include "server/values/client.h"
#include "server/values/turns.h"
#include "shm/lock/lock_set.h"

namespace tensord::server {

// By what a call can wait for, and so by the limit that it counts against.
enum class CallKind {
  kControl,  // Nothing for long, or a name: the registry limits those.
  kWatch,
  kData,     // A lock, a version or its client.
  kLock,     // The same, and it holds locks for as long as its connection lasts.
  kUpload,   // The same as kData, and its requests carry values.
  kRelease,  // It is what frees the others, so no limit applies.
};

// Messages and buffers of up to this size are bounded only by the number of calls.
inline constexpr std::uint64_t kSmallMessageBytes = 32 << 10;

class RunningCall;

// Thread-safe.
class RunningCalls {
 public:
  RunningCalls(ServerState& store, std::size_t most_data_calls, std::size_t most_waiting_calls);

  // More than can wait for ever, so the calls that a client has queued always get their turn.
  std::size_t most_on_one_connection() const noexcept;

  // Besides releases.
  std::size_t most_at_once() const noexcept;

 private:
  friend class RunningCall;
  using Filter = std::function<bool(const RunningCall&)>;

  // Cuts off the calls that the filter picks, if they have stalled for that long. Returns whether
  // there were any.
  bool cut_off(const Filter& filter, Clock::duration stall, std::string_view why)
      TENSORD_REQUIRES(mutex_);

  // The same for those that have a share of the quota, which is wanted.
  void reclaim(Quota& quota, Clock::duration stall, std::string_view why);

  void cut_off_abandoned();

  ServerState& store_;
  Quota data_calls_;
  Quota watches_;
  Quota messages_;
  Quota unparsed_;  // The requests that wait for a share of messages_.
  Quota buffers_;
  Turns uploads_;     // By connection.
  Turns lock_waits_;  // By what they ask for.
  Alarm alarm_;

  Mutex mutex_;
  std::list<RunningCall*> calls_ TENSORD_GUARDED_BY(mutex_);
  bool is_watching_ TENSORD_GUARDED_BY(mutex_) = false;  // The alarm is set.
  std::map<const Quota*, Clock::time_point> next_reclaim_ TENSORD_GUARDED_BY(mutex_);
  std::jthread watchdog_;  // Last, so that it stops first.
};

// One of them. Whatever waits for room throws Interrupted if the call is cancelled, and OutOfMemory
// if the calls that have the room neither finish nor can be cut off.
class RunningCall {
 public:
  // Marks the call as waiting for its client, for a message of about that size, or for a channel's
  // receivers.
  class Waiting {
   public:
    enum class For { kRequest, kResponse, kSlot };

    Waiting(RunningCall& call, For what, std::uint64_t bytes) noexcept;
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();  // The call has been cut off by then, or will not be for this wait.

   private:
    RunningCall& call_;
  };

  RunningCall(RunningCalls& calls, std::string_view method, CallKind kind, Client& client,
              Cancelled cancelled);
  RunningCall(const RunningCall&) = delete;
  RunningCall& operator=(const RunningCall&) = delete;
  ~RunningCall();

  // Waits for the call's turn under the limits of its kind.
  void admit();

  // The last request has come, so another upload of the connection may begin.
  void end_upload() noexcept { upload_.reset(); }

  // LockSet::take(), in turn with the calls that ask for the very same. Whoever waits in shared
  // memory wakes every few milliseconds, so thousands would leave no time for their holder's
  // Unlock.
  void take_locks(shm::LockSet& locks, std::span<shm::LockRequest> requests, Timeout timeout);

  // The NAME or NAME:KEY that the call is about.
  void set_name(std::string_view name);

  // Says how much memory the call's messages, and what it makes of them, take from now on. It waits
  // if that is more than before. `unparsed` is the size of a request that it has meanwhile.
  void hold_memory(std::uint64_t bytes, std::uint64_t unparsed = 0);
  std::uint64_t held_memory() const noexcept { return memory_.amount(); }
  void release_memory(std::uint64_t bytes) {
    hold_memory(held_memory() - std::min(held_memory(), bytes));
  }

  // For more memory, which the call can do without or find elsewhere. It never waits.
  bool try_hold_buffer(std::uint64_t bytes);
  void release_buffer(std::uint64_t bytes) { buffer_.resize(buffer_.amount() - bytes); }

  // What the call keeps of the store: that many bytes of its own, and that revision of its name,
  // which nothing else may keep once the name is rebound.
  void keep_bytes(std::uint64_t bytes) noexcept { kept_bytes_ = bytes; }
  void keep_revision(std::uint64_t revision) noexcept { kept_revision_ = revision; }
  void keep_nothing() noexcept { kept_bytes_ = kept_revision_ = 0; }

  // Runs `allocate`, and again if the store was full but stalled calls can be cut off.
  template <typename Allocate>
  auto with_room(const Allocate& allocate) {
    for (std::optional<Clock::time_point> first_failure;;) {
      try {
        return allocate();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kOutOfMemory) throw;
        if (!first_failure) first_failure = Clock::now();
        if (!make_room(*first_failure)) throw;
      }
    }
  }

  // Zero unless it is waiting for its client.
  Clock::duration stalled_for() const noexcept;
  bool is_cut_off() const noexcept { return cut_off_at_.load() != Clock::time_point::max(); }

  // For a call that ends itself because its client has stalled.
  void log_cut_off(std::string_view reason) const;

 private:
  friend class RunningCalls;

  // False if no share of the quota has changed for that long.
  bool await(Quota::Share& share, std::uint64_t amount, Clock::duration longest,
             std::string_view why);

  bool make_room(Clock::time_point first_failure);
  bool has_share_of(const Quota& quota) const noexcept;
  bool keeps_store_memory() const;

  RunningCalls& calls_;
  const std::string_view method_;
  const CallKind kind_;
  Client& client_;
  const Cancelled cancelled_;
  std::string name_;  // Set under the mutex of calls_.
  std::list<RunningCall*>::iterator position_;

  Quota::Share permit_;
  Quota::Share memory_;
  Quota::Share buffer_;
  std::optional<Turns::Place> upload_;

  std::atomic<bool> has_held_much_{false};
  std::atomic<Waiting::For> waits_for_{};
  std::atomic<std::uint64_t> kept_bytes_{0};
  std::atomic<std::uint64_t> kept_revision_{0};
  std::atomic<Clock::time_point> waits_since_{Clock::time_point::max()};
  std::atomic<Clock::time_point> cut_off_at_{Clock::time_point::max()};
};

}  // namespace tensord::server
