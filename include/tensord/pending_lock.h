#pragma once

#include <tensord/tensor.h>

#include <memory>
#include <optional>
#include <vector>

namespace tensord {

struct LockOptions {
  Timeout timeout = kForever;
  bool allow_torn = false;  // As ReadOptions::allow_torn, and WriteOptions::repair.
};

[[nodiscard]] TENSORD_API Guard lock(const std::vector<Tensor>& read,
                                     const std::vector<Tensor>& write, const LockOptions& options);

// lock(), for an event loop: a wait that never sleeps. It holds nothing, so destroying it is all
// that cancelling takes.
class TENSORD_API PendingLock {
 public:
  PendingLock(std::vector<Tensor> read, std::vector<Tensor> write, const LockOptions& options = {});
  PendingLock(PendingLock&& other) noexcept;
  PendingLock& operator=(PendingLock&& other) noexcept;
  ~PendingLock();

  // The guard, if the locks can be had now. The first call only tries. Later ones keep a place in
  // line, if they come about every millisecond, and throw Timeout once the time is up.
  [[nodiscard]] std::optional<Guard> poll();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tensord
