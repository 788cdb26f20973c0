#pragma once

#include <tensord/export.h>
#include <tensord/timeout.h>

#include <memory>

namespace tensord {
namespace internal {
struct Access;
class GuardedWork;
}  // namespace internal
namespace shm {
struct GuardState;
enum class Ending : unsigned char;
}  // namespace shm

struct ReadOptions {
  Timeout timeout = kForever;
  bool allow_torn = false;  // Lock a torn tensor in order to inspect it.
};

struct WriteOptions {
  Timeout timeout = kForever;
  // Lock a torn tensor too. It stops being torn at the outermost release, unless an exception is
  // what releases this guard.
  bool repair = false;
};

// Holds one lock or several until it is destroyed or released. Releasing a write lock makes a new
// version. On a GPU, a release first waits for the work that was issued there: see StreamScope.
//
// An exception that leaves the guard's scope undoes nothing: what was written so far becomes the
// new version. If that would be wrong, catch it and call tear(). The guard does so by itself when
// the thread's Interrupter has caused the exception.
//
// An atomic tensor is different. Its write guard begins by saving the view that it was taken on,
// and the exception, abandon() and tear() all undo that and the ops inside the guard.
//
// The thread that took a guard is inside it, and may take its locks again: ops work there. On
// another thread they wait for it, except through Tensor::under() or a LockContext. The guard keeps
// its tensors' memory alive, and may be destroyed on any thread. In a forked child it holds
// nothing.
class TENSORD_API Guard {
 public:
  Guard() noexcept;  // Holds nothing.
  Guard(Guard&& other) noexcept;
  Guard& operator=(Guard&& other) noexcept;
  ~Guard();

  void release() noexcept;

  // Releases as an exception would: a tensor that was locked for repair stays torn.
  void abandon() noexcept;

  // Releases as the process's death would: what was locked for writing is torn.
  void tear() noexcept;

 private:
  friend struct internal::Access;
  friend class LockContext;
  friend class Tensor;
  [[gnu::visibility("hidden")]] void close(shm::Ending ending) noexcept;

  std::shared_ptr<shm::GuardState> state_;
  std::unique_ptr<internal::GuardedWork> gpu_work_;
  int exceptions_ = -1;  // For a repair or an atomic write, how many were in flight when it began.
  int interruptions_ = 0;  // How many were already unwinding the thread then.
};

}  // namespace tensord
