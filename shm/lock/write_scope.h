// What a write means for versions, for the torn flag and for the undo log. Ops, guards and the
// locks of gRPC clients all begin and end their writes here, and nowhere else.
#pragma once

#include "shm/lock/lock_set.h"
#include "shm/undo/saver.h"

namespace tensord::shm {

// On an atomic segment, any but the first undoes the write.
enum class Ending : unsigned char {
  kComplete,     // What was locked for repair is whole, from the outermost release on.
  kAbandoned,    // The program chose to leave early. The data is as whole as it was before.
  kInterrupted,  // The write stopped where nobody chose to. It is torn, as by a death.
};

// A write to everything that a LockSet has for writing. The set must be held throughout.
class WriteScope {
 public:
  explicit WriteScope(LockSet& locks) noexcept : locks_(locks) {}

  // For a guard: call before the first byte changes. Until then, a death tears nothing and the
  // release is not a new version. In atomic segments it first saves the views of the sorted
  // requests, or throws OutOfMemory and has not begun.
  void begin(std::span<const LockRequest> sorted) {
    for (LockSet::Run& run : locks_.runs()) {
      if (is_transaction(run)) [[unlikely]]
        save_views(run, sorted);
    }
    begin();
  }

  // The same, but quicker, for a set that has only that lock, which is not atomic and no repair.
  void begin(const StorageLock& only) noexcept {
    only.begin_writing();
    is_plain_ = true;
    has_begun_ = true;
  }

  // Call before the release.
  void end(Ending ending) noexcept {
    if (std::exchange(has_begun_, false) && (!is_plain_ || ending == Ending::kInterrupted))
        [[unlikely]]
      settle(ending);
  }

  // Runs an op that writes to `target` alone. `body` gets a function that begins, to call once its
  // checks have passed, and the op's journal or null. So one that fails earlier changes nothing,
  // and one that fails later is interrupted.
  template <typename Body>
  void run(const Lockable& target, const Body& body) {
    is_op_ = true;
    if (!target.segment->is_atomic()) [[likely]]
      return run_with(nullptr, body);
    Saver saver(*target.segment, join_transaction(*locks_.find(target.key())));
    run_with(&saver, body);
  }

 private:
  template <typename Body>
  void run_with(ops::Journal* journal, const Body& body) {
    try {
      body([this] { begin(); }, journal);
    } catch (...) {
      end(Ending::kInterrupted);
      throw;
    }
    end(Ending::kComplete);
  }

  static bool is_transaction(const LockSet::Run& run) noexcept {
    return run.mode == Mode::kWrite && run.segment->is_atomic();
  }

  void begin() noexcept {
    is_plain_ = true;
    for (const LockSet::Run& run : locks_.runs()) {
      if (run.mode == Mode::kRead) continue;
      for (std::uint32_t i = 0; i < run.count; ++i) run.lock(i).begin_writing();
      is_plain_ = is_plain_ && !run.allow_torn && (is_op_ || !run.segment->is_atomic());
    }
    has_begun_ = true;
  }

  static Savepoint::List join_transaction(const LockSet::Run& run);
  static void save_views(LockSet::Run& run, std::span<const LockRequest> sorted);
  void settle(Ending ending) const noexcept;
  bool settle_transaction(LockSet::Run& run, Ending ending) const noexcept;

  LockSet& locks_;
  bool is_op_ = false;
  bool has_begun_ = false;
  bool is_plain_ = true;  // Only an interruption needs more than the release.
};

}  // namespace tensord::shm
