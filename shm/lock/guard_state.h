// Guards: locks that stay held while other code runs, and which that code may enter again.
//
// Code is inside the guards of its *context*. That is its thread's own list, unless a
// LockContextScope names another.
#pragma once

#include <atomic>
#include <optional>

#include "shm/lock/write_scope.h"

namespace tensord::shm {

// What is behind a Guard. One thread at a time opens and closes it, and any may look into it.
struct GuardState {
  GuardState() noexcept;

  // With `locks` taken for these requests: begins the write, and lets code enter. If it throws, as
  // WriteScope::begin() may, it has released them.
  void open(std::span<const LockRequest> sorted);

  // Takes one lock and opens, if LockSet::try_take_again() can.
  bool try_reopen(const Lockable& target, Mode mode);

  // Lets no more code enter, ahead of close(). The locks stay held.
  void bar_entry() noexcept { open_in_.store(0, std::memory_order_relaxed); }

  // Ends the write, and releases. `is_shared` is as for LockSet::release().
  void close(Ending ending, bool is_shared = true) noexcept;

  bool is_open() const noexcept {
    return open_in_.load(std::memory_order_acquire) == fork_generation();
  }

  // Records that it can be reached otherwise than through its thread's own list.
  void share() noexcept { is_shared_.store(true, std::memory_order_relaxed); }
  bool is_shared() const noexcept { return is_shared_.load(std::memory_order_relaxed); }

  std::optional<Hazard> hazard;  // Worth having once this state is used again.
  LockSet locks;

 private:
  WriteScope write_{locks};
  std::atomic<std::uint32_t> open_in_{0};  // A fork generation, or 0.
  std::atomic<bool> is_shared_{false};
};

using Guards = std::vector<std::shared_ptr<GuardState>>;

// Takes the locks as an open guard, which the calling code is inside from now on.
std::shared_ptr<GuardState> open_guard(std::span<LockRequest> requests, Timeout timeout);

// The same for one lock that is free and whole, and not an atomic write, if the thread's last guard
// can serve again. It puts that in `empty`, and returns whether it could.
template <Mode kMode>
bool try_reopen_guard(const Lockable& target, std::shared_ptr<GuardState>& empty);

// The same for a guard whose locks have been taken.
void open_guard(const std::shared_ptr<GuardState>& guard, std::span<const LockRequest> sorted);

// For any thread. It leaves `guard` null.
void close_guard(std::shared_ptr<GuardState>&& guard, Ending ending) noexcept;

// The calling code's guards, outermost first. Some may be closed. Valid until the next is opened.
std::span<const std::shared_ptr<GuardState>> guards_of_context();

// The open guards that this thread took, in whichever context.
Guards guards_of_thread();

// Empty, but with room for the runs of this thread's next op, which then allocates nothing.
std::vector<LockSet::Run>& spare_runs();

// Whether the guards that this thread took in other contexts can be left only by this thread.
bool thread_runs_tasks() noexcept;

}  // namespace tensord::shm
