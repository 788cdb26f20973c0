// What can be locked, and how a lock is asked for.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/contents.h"
#include "shm/lock/storage_lock.h"

namespace tensord::shm {

struct GuardState;

// The place of a lock in the one order in which several are taken. It is the same in every process,
// and for every mapping of the segment.
using LockKey = std::pair<SegmentId, std::uint32_t>;

// A storage's lock in one mapping of its segment, and what messages call the storage. Immutable.
class Lockable : public std::enable_shared_from_this<Lockable> {
 public:
  static std::shared_ptr<const Lockable> make(std::shared_ptr<const Segment> segment,
                                              const Storage& storage, std::string name);

  LockKey key() const noexcept { return {segment->id(), index}; }
  StorageLock storage_lock() const noexcept { return {*segment, index}; }
  std::string label() const;

  // Whether that view of its storage is all that the lock guards, so that overwriting it mends.
  bool is_covered_by(const Layout& layout) const {
    return covers(layout, storage) && (!segment->is_atomic() || segment->lock_count() == 1);
  }

  // Throws Conflict if its name has been given to another tensor or bundle. Whoever uses the name
  // would then miss a write here, and would end no wait here.
  void check_not_replaced() const {
    if (is_replaced()) [[unlikely]]
      fail_replaced();
  }
  bool is_replaced() const noexcept { return retired_.load() == kReplaced; }

  // The same, or PermissionDenied if its bundle is sealed.
  void check_writable() const {
    check_not_replaced();
    if (segment->is_sealed()) [[unlikely]]
      fail_sealed();
  }
  bool is_writable() const noexcept { return !is_replaced() && !segment->is_sealed(); }

  const std::shared_ptr<const Segment> segment;
  const std::uint32_t index;  // Of the lock, which in an atomic segment is not the storage's own.
  const Storage storage;
  const std::string name;  // Empty if the storage has none.

 private:
  friend class Hazard;
  Lockable(std::shared_ptr<const Segment> segment, const Storage& storage, std::string name);

  [[noreturn]] void fail_replaced() const;
  [[noreturn]] void fail_sealed() const;

  const std::atomic<std::uint32_t>& retired_;  // The header's or the cell's.
  mutable std::atomic<bool> was_protected_{false};
};

// A hazard pointer: it keeps one Lockable alive, as a shared_ptr would, but with no atomic
// read-modify-write. Those two would add a third to an uncontended lock. If the Lockable's
// last shared_ptr goes meanwhile, the hazard inherits it.
class Hazard {
 public:
  Hazard();
  Hazard(const Hazard&) = delete;
  Hazard& operator=(const Hazard&) = delete;
  ~Hazard();

  // The caller has a shared_ptr, and giving that up publishes these stores to whoever has the last.
  void protect(const Lockable& target) noexcept {
    target_.store(&target, std::memory_order_relaxed);
    if (!target.was_protected_.load(std::memory_order_relaxed))
      target.was_protected_.store(true, std::memory_order_relaxed);
  }

  void clear() noexcept {
    target_.store(nullptr, std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // retire() makes this a real fence.
    if (has_inherited_.load(std::memory_order_relaxed)) [[unlikely]]
      drop_inherited();
  }

 private:
  friend class Lockable;
  static void retire(const Lockable* target) noexcept;
  void drop_inherited() noexcept;

  std::atomic<const Lockable*> target_{nullptr};
  std::atomic<bool> has_inherited_{false};
  // Under fork_mutex().
  std::vector<std::shared_ptr<const Lockable>> inherited_;
  Hazard* next_ = nullptr;
};

// What it points to must outlive the call that takes the lock.
struct LockRequest {
  const Lockable* target = nullptr;
  Mode mode = Mode::kRead;
  bool allow_torn = false;  // With kWrite, that is a repair.
  // A guard that the caller counts as inside of, beside those of its context. Either may be null.
  const std::shared_ptr<GuardState>* within = nullptr;
  // What a guard may change in the storage, other than by ops. An atomic segment saves that.
  const Layout* layout = nullptr;
};

}  // namespace tensord::shm
