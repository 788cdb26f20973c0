// Keeps the slabs that a store has used lately mapped, so that the next small tensor in one needs
// neither its descriptor nor a new mapping. That keeps no tensor: the daemon frees those by the
// bits of shm/holds.h, and a whole slab once it has none.
//
// The library has no thread that could let go of them in time, so the store's next call does.
#pragma once

#include <memory>
#include <unordered_map>

#include "os/deadline.h"
#include "shm/segment.h"

namespace tensord::client {

// Thread-safe.
class RecentSlabs {
 public:
  // For any result of attach(). Other segments than sparse slabs are not kept.
  void note_use(const std::shared_ptr<const shm::Segment>& segment);

  void forget(const std::shared_ptr<const shm::Segment>& slab);
  void forget_unused();  // For some seconds.
  void clear();

 private:
  using LastUses = std::unordered_map<std::shared_ptr<const shm::Segment>, Clock::time_point>;

  // Under fork_mutex().
  LastUses last_uses_;
  Clock::time_point next_sweep_{};
};

}  // namespace tensord::client
