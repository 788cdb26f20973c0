// The storages of unnamed tensors that this process has just dropped. An op's next result takes one
// of them, and so needs no call, no mapping and no page fault.
//
// A storage comes here only if nobody else can see it: its last handle is gone, no reference or
// copy-on-write mapping was ever made of it, and the process has not forked since it was allocated.
//
// Nothing here is kept from the daemon, which frees it soon, or at once if it wants the room. A
// small storage is no longer held in its slab (shm/holds.h), and a large one's segment is marked as
// idle (shm/reuse.h).
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/rpc/daemon_link.h"
#include "core/contents.h"
#include "shm/segment.h"

namespace tensord::client {

// Thread-safe. It must be owned by a shared_ptr, since tensors may outlive it.
class DroppedStorages : public std::enable_shared_from_this<DroppedStorages> {
 public:
  using SegmentPtr = std::shared_ptr<const shm::Segment>;

  struct Reused {
    SegmentPtr segment;  // As from keep_once_dropped().
    Storage storage;
  };

  DroppedStorages() { dropped_.reserve(kMostKept); }

  // For a new unnamed tensor in host memory. `mapped` is from attach(), and `held` from hold(). The
  // result stands for `held`, and the storage comes here when its last copy goes.
  SegmentPtr keep_once_dropped(const SegmentPtr& mapped, SegmentPtr held, const Storage& storage);

  // Call it before anything but a copy of `segment` can reach the tensor's memory. It does nothing
  // unless that is a result of keep_once_dropped().
  static void never_reuse(const SegmentPtr& segment);

  // The last dropped that is at most an eighth too large. Its lock is as new, and its values are
  // anything.
  std::optional<Reused> take(DaemonLink& link, std::uint64_t bytes);

  // Unmaps what can no longer be taken, so that the daemon can recycle it.
  void forget_expired();
  void clear();

 private:
  static constexpr std::size_t kMostKept = 16;

  struct Entry {
    bool is_fresh(Clock::time_point now) const;  // Under fork_mutex().

    SegmentPtr whole;                        // The segment of a large storage.
    std::weak_ptr<const shm::Segment> slab;  // That of a small one.
    Storage storage;
    Clock::time_point expiry;
    std::uint64_t forks = 0;
  };

  struct Deleter;

  SegmentPtr lend(Entry entry, SegmentPtr held);
  void keep(Entry entry) noexcept;

  std::vector<Entry> dropped_;  // The oldest first. Under fork_mutex().
};

}  // namespace tensord::client
