#include "shm/lock/guard_state.h"

#include <pthread.h>
#include <tensord/lock_context.h>

#include <algorithm>

namespace tensord {
namespace shm {
namespace {

bool is_closed(const std::shared_ptr<GuardState>& guard) noexcept { return !guard->is_open(); }

[[gnu::noinline]] void drop(std::shared_ptr<GuardState>& guard) noexcept { guard.reset(); }

[[gnu::tls_model("initial-exec")]] thread_local constinit ThreadGuards* of_this_thread = nullptr;

}  // namespace

// What one thread knows of guards.
struct ThreadGuards {
  // It is made again if need be, so the destructors of thread-local and static objects can lock.
  static ThreadGuards& get() {
    if (of_this_thread == nullptr) [[unlikely]]
      pthread_setspecific(key, of_this_thread = new ThreadGuards);
    return *of_this_thread;
  }

  Guards& context() noexcept { return scope != nullptr ? scope->context_.guards_ : own; }

  // A closed guard that nobody else refers to any longer, or null.
  std::shared_ptr<GuardState> take_unused() {
    if (scope == nullptr) return std::move(spare);
    constexpr std::size_t kMostTried = 4;
    for (std::size_t i = 0; i < std::min(of_tasks.size(), kMostTried); ++i) {
      if (of_tasks[i].use_count() > 1) continue;
      std::swap(of_tasks[i], of_tasks.back());
      return of_tasks.back();
    }
    return nullptr;
  }

  // The context's only guard, if just the context and `of_tasks` still refer to it. Otherwise null.
  const std::shared_ptr<GuardState>* unused_in_scope() const noexcept {
    const Guards& guards = scope->context_.guards_;
    const bool is_unused = guards.size() == 1 && !of_tasks.empty() &&
                           guards[0] == of_tasks.back() && guards[0].use_count() <= 2;
    return is_unused ? guards.data() : nullptr;
  }

  void add(const std::shared_ptr<GuardState>& guard) {
    const auto append = [&guard](Guards& guards, bool prunes) {
      if (!guards.empty() && guards.back() == guard) return;  // It is being used again.
      if (prunes) std::erase_if(guards, is_closed);
      guards.push_back(guard);
    };
    append(context(), true);
    if (scope == nullptr) return;
    guard->share();
    append(of_tasks, of_tasks.size() == of_tasks.capacity() && of_tasks.size() > 2);
  }

  static const pthread_key_t key;  // For its destructor.

  LockContextScope* scope = nullptr;
  Guards own;
  Guards of_tasks;  // Those taken under a LockContextScope.
  // The last of `own` once it is closed, if nobody else has seen it. Using it again saves an
  // allocation and four atomic operations, which would double the cost of a lock.
  std::shared_ptr<GuardState> spare;
  std::vector<LockSet::Run> spare_runs;
};

const pthread_key_t ThreadGuards::key = []() noexcept {
  pthread_key_t made{};
  pthread_key_create(&made,
                     [](void* /*thread*/) { delete std::exchange(of_this_thread, nullptr); });
  return made;
}();

GuardState::GuardState() noexcept =
    default;  // Not in the class, where it would zero all bytes first.

void GuardState::open(std::span<const LockRequest> sorted) {
  locks.keep_mapped(hazard ? &*hazard : nullptr);
  try {
    write_.begin(sorted);
  } catch (...) {
    locks.release();
    throw;
  }
  open_in_.store(fork_generation(), std::memory_order_release);
}

bool GuardState::try_reopen(const Lockable& target, Mode mode) {
  const StorageLock lock = target.storage_lock();
  if (!hazard || !locks.try_take_again(target, lock, mode, *hazard)) [[unlikely]]
    return false;
  if (mode == Mode::kWrite) write_.begin(lock);
  open_in_.store(fork_generation(), std::memory_order_release);
  return true;
}

void GuardState::close(Ending ending, bool is_shared) noexcept {
  open_in_.store(0, std::memory_order_relaxed);
  write_.end(ending);
  locks.release(is_shared);
}

[[gnu::flatten]] std::shared_ptr<GuardState> open_guard(std::span<LockRequest> requests,
                                                        Timeout timeout) {
  ThreadGuards& thread = ThreadGuards::get();
  std::shared_ptr<GuardState> guard = thread.take_unused();
  if (!guard) {
    guard = std::make_shared<GuardState>();
  } else if (!guard->hazard) {
    guard->hazard.emplace();
  }
  guard->locks.take(requests, timeout);
  thread.add(guard);
  guard->open(requests);
  return guard;
}

template <Mode kMode>
[[gnu::flatten]] bool try_reopen_guard(const Lockable& target, std::shared_ptr<GuardState>& empty) {
  ThreadGuards* const thread = of_this_thread;
  if (thread == nullptr) [[unlikely]]
    return false;
  if (thread->scope != nullptr) {
    const std::shared_ptr<GuardState>* const unused = thread->unused_in_scope();
    if (unused == nullptr || !(*unused)->try_reopen(target, kMode)) return false;
    std::shared_ptr(*unused).swap(empty);
    return true;
  }
  if (thread->own.size() != 1 || thread->own[0] != thread->spare ||
      !thread->spare->try_reopen(target, kMode)) [[unlikely]]
    return false;
  empty.swap(thread->spare);
  return true;
}

template bool try_reopen_guard<Mode::kRead>(const Lockable&, std::shared_ptr<GuardState>&);
template bool try_reopen_guard<Mode::kWrite>(const Lockable&, std::shared_ptr<GuardState>&);

void open_guard(const std::shared_ptr<GuardState>& guard, std::span<const LockRequest> sorted) {
  ThreadGuards::get().add(guard);
  guard->open(sorted);
}

[[gnu::flatten]] void close_guard(std::shared_ptr<GuardState>&& guard, Ending ending) noexcept {
  ThreadGuards* const thread = of_this_thread;
  const bool is_private = !guard->is_shared() && thread != nullptr && !thread->own.empty() &&
                          thread->own.back() == guard;
  guard->close(ending, !is_private);
  if (is_private) thread->spare.swap(guard);
  if (guard) drop(guard);
}

std::span<const std::shared_ptr<GuardState>> guards_of_context() {
  return ThreadGuards::get().context();
}

Guards guards_of_thread() {
  const ThreadGuards& thread = ThreadGuards::get();
  Guards guards = thread.own;
  guards.insert(guards.end(), thread.of_tasks.begin(), thread.of_tasks.end());
  std::erase_if(guards, is_closed);
  return guards;
}

std::vector<LockSet::Run>& spare_runs() { return ThreadGuards::get().spare_runs; }

bool thread_runs_tasks() noexcept {
  LockContextScope* const scope = ThreadGuards::get().scope;
  return scope != nullptr && scope->thread_runs_tasks();
}

}  // namespace shm

LockContext::LockContext(const LockContext& other) {
  std::remove_copy_if(other.guards_.begin(), other.guards_.end(), std::back_inserter(guards_),
                      shm::is_closed);
}

bool LockContext::is_inside(const Guard& guard) const noexcept {
  return std::find(guards_.begin(), guards_.end(), guard.state_) != guards_.end();
}

bool LockContext::is_inside_any() const noexcept {
  return !std::all_of(guards_.begin(), guards_.end(), shm::is_closed);
}

LockContextScope::LockContextScope(LockContext& context)
    : context_(context),
      thread_(shm::ThreadGuards::get()),
      outer_(std::exchange(thread_.scope, this)) {}

LockContextScope::~LockContextScope() { thread_.scope = outer_; }

}  // namespace tensord
