#include "shm/lock/hold.h"

#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/text.h"
#include "shm/lock/storage_lock.h"

namespace tensord::shm {

std::shared_ptr<const Lockable> Lockable::make(std::shared_ptr<const Segment> segment,
                                               std::uint32_t slot, std::string name) {
  return {new Lockable(std::move(segment), slot, std::move(name)), Hold::retire};
}

std::string Lockable::label() const { return name.empty() ? "an unnamed tensor" : quote(name); }

// It has no destructor, because those of other thread-local and static objects may still lock.
struct Hold::ThreadList {
  Hold* busy = nullptr;  // Also those released since the last search.
  Hold* spare = nullptr;

  static void on_thread_exit(void* pointer) noexcept {
    auto& list = *static_cast<ThreadList*>(pointer);
    const std::lock_guard lock(fork_mutex());
    for (Hold* hold : {std::exchange(list.busy, nullptr), std::exchange(list.spare, nullptr)}) {
      for (; hold != nullptr; hold = hold->next_) hold->list_.store(nullptr);
    }
  }
};

Hold::ThreadList& Hold::thread_list() noexcept {
  [[gnu::tls_model("initial-exec")]] thread_local constinit ThreadList list;
  return list;
}

[[gnu::noinline]] Hold* Hold::adopt_or_create(ThreadList& list) {
  const std::lock_guard lock(fork_mutex());
  static constinit pthread_key_t exit_key{};
  if (all_ == nullptr) pthread_key_create(&exit_key, ThreadList::on_thread_exit);
  pthread_setspecific(exit_key, &list);
  Hold* hold = all_;
  while (hold != nullptr && (hold->list_.load() != nullptr || hold->target_.load() != nullptr))
    hold = hold->next_of_all_;
  if (hold == nullptr) {
    hold = new Hold;
    hold->next_of_all_ = std::exchange(all_, hold);
  }
  hold->list_.store(&list);
  return hold;
}

Hold* Hold::reenter(LockKey key, std::optional<LockKey>& later) noexcept {
  ThreadList& list = thread_list();
  for (Hold** link = &list.busy; *link != nullptr;) {
    Hold* const hold = *link;
    if (hold->target_.load(std::memory_order_acquire) == nullptr) {
      *link = std::exchange(hold->next_, list.spare);
      list.spare = hold;
      continue;
    }
    link = &hold->next_;
    if (hold->is_inherited() || hold->end() <= key) continue;
    std::uint32_t guards = hold->guards_.load();
    if (key < hold->first()) {
      if (guards != 0) later = hold->first();
      continue;
    }
    while (guards != 0) {
      if (hold->guards_.compare_exchange_weak(guards, guards + 1)) return hold;
    }
  }
  return nullptr;
}

Hold* Hold::begin(const Lockable& first, Mode mode) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const Segment& segment = *first.segment;
  const SessionId session = segment.liveness().self();
  ThreadList& list = thread_list();
  Hold* const hold =
      list.spare != nullptr ? std::exchange(list.spare, list.spare->next_) : adopt_or_create(list);
  hold->next_ = std::exchange(list.busy, hold);  // Still spare, should the next line throw.
  hold->record_ =
      mode == Mode::kRead ? &claim_reader_record(segment, session, first.index) : nullptr;
  hold->segment_ = &segment;
  hold->segment_id_ = segment.id();
  hold->first_ = first.index;
  hold->count_ = 0;
  hold->mode_ = mode;
  hold->generation_ = fork_generation();
  hold->session_ = session;
  hold->guards_.store(1, kRelaxed);
  // The caller has a shared_ptr, and giving that up publishes these to whoever retires `first`.
  hold->target_.store(&first, std::memory_order_release);
  if (!first.was_held_.load(kRelaxed)) first.was_held_.store(true, kRelaxed);
  return hold;
}

void Hold::leave() noexcept {
  // The only guard, on the only thread that could add another, needs no atomic operation.
  if (list_.load() == &thread_list() && guards_.load() == 1) [[likely]] {
    guards_.store(0, std::memory_order_relaxed);
    unlock();
    target_.store(nullptr, std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // retire() makes this a real fence.
  } else if (guards_.fetch_sub(1) == 1) {
    unlock();
    target_.store(nullptr);
  }
  if (retired_target_.load() != nullptr) [[unlikely]]
    delete_unheld();
}

void Hold::unlock() noexcept {
  if (is_inherited()) return;
  const Segment& segment = *segment_;
  if (mode_ == Mode::kRead) return release_reader_record(segment, *record_);
  for (std::uint32_t i = 0; i < count_; ++i) StorageLock(segment, first_ + i).unlock_write();
}

void Hold::retire(const Lockable* target) noexcept {
  bool held = false;
  bool by_another_thread = false;
  if (target->was_held_.load(std::memory_order_relaxed)) {
    const std::lock_guard lock(fork_mutex());
    for (Hold* hold = all_; hold != nullptr; hold = hold->next_of_all_) {
      if (hold->target_.load() != target) continue;
      hold->retired_target_.store(target);
      held = true;
      by_another_thread = by_another_thread || hold->list_.load() != &thread_list();
    }
    if (held) target->next_retired_ = std::exchange(retired_, target);
  }
  if (!held) {
    delete target;
    return;
  }
  // A guard may be leaving just now. After the barrier, either it sees the mark or we see it gone.
  // If the kernel refuses one, the worst is that the memory stays mapped until its next unlock.
  if (by_another_thread) {
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
    syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0);
  }
  delete_unheld();
}

[[gnu::noinline]] void Hold::delete_unheld() noexcept {
  const Lockable* unheld = nullptr;
  {
    const std::lock_guard lock(fork_mutex());
    for (const Lockable* target = std::exchange(retired_, nullptr); target != nullptr;) {
      bool held = false;
      for (Hold* hold = all_; hold != nullptr; hold = hold->next_of_all_) {
        if (hold->target_.load() == target) {
          held = true;
        } else if (hold->retired_target_.load() == target) {
          hold->retired_target_.store(nullptr);
        }
      }
      const Lockable* const next = target->next_retired_;
      target->next_retired_ = std::exchange(held ? retired_ : unheld, target);
      target = next;
    }
  }
  while (unheld != nullptr) delete std::exchange(unheld, unheld->next_retired_);
}

}  // namespace tensord::shm
