// What a write means for versions and for the torn flag. Ops, guards and the locks of gRPC clients
// all begin and end their writes here, and nowhere else.
#pragma once

#include "shm/lock/lock_set.h"

namespace tensord::shm {

enum class Ending : unsigned char {
  kComplete,     // What was locked for repair is whole, from the outermost release on.
  kAbandoned,    // The program chose to leave early. The data is as whole as it was before.
  kInterrupted,  // The write stopped where nobody chose to. It is torn, as by a death.
};

// A write to everything that a LockSet has for writing. The set must be held throughout.
class WriteScope {
 public:
  explicit WriteScope(LockSet& locks) noexcept : locks_(locks) {}

  // Call before the first byte changes. Until then, a death tears nothing and the release is not a
  // new version.
  void begin() noexcept {
    is_repair_ = false;
    for_each_lock([this](const LockSet::Run& run, const StorageLock& lock) {
      lock.begin_writing();
      is_repair_ = is_repair_ || run.allow_torn;
    });
    has_begun_ = true;
  }

  // The same, but quicker, for a set that has only that lock and is no repair.
  void begin(const StorageLock& only) noexcept {
    only.begin_writing();
    is_repair_ = false;
    has_begun_ = true;
  }

  // Call before the release.
  void end(Ending ending) noexcept {
    if (std::exchange(has_begun_, false) && (is_repair_ || ending == Ending::kInterrupted))
        [[unlikely]]
      tear_or_mend(ending);
  }

  // Runs an op. `body` gets begin() as a function, to call once its checks have passed. So one that
  // fails earlier changes nothing, and one that fails later tears.
  template <typename Body>
  void run(const Body& body) {
    try {
      body([this] { begin(); });
    } catch (...) {
      end(Ending::kInterrupted);
      throw;
    }
    end(Ending::kComplete);
  }

 private:
  [[gnu::noinline]] void tear_or_mend(Ending ending) const noexcept {
    if (locks_.is_inherited()) return;
    for_each_lock([ending](const LockSet::Run& run, const StorageLock& lock) {
      if (ending == Ending::kInterrupted) {
        lock.tear();
      } else if (run.allow_torn && ending == Ending::kComplete) {
        lock.mend();
      } else if (run.allow_torn) {
        lock.cancel_mend();
      }
    });
  }

  template <typename Visit>
  void for_each_lock(const Visit& visit) const noexcept {
    for (const LockSet::Run& run : locks_.runs()) {
      if (run.mode == Mode::kRead) continue;
      for (std::uint32_t i = 0; i < run.count; ++i) visit(run, run.lock(i));
    }
  }

  LockSet& locks_;
  bool has_begun_ = false;
  bool is_repair_ = false;  // Of any of the locks.
};

}  // namespace tensord::shm
