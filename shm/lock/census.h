// Who holds a segment's locks, for people and for metrics. It takes no lock, changes nothing, and
// may be out of date on return.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "shm/liveness.h"

namespace tensord::shm {

struct Census {
  // A living session's hold on consecutive locks.
  struct Run {
    SessionId session = 0;
    bool is_writer = false;
    std::uint32_t first = 0;
    std::uint32_t count = 0;
    std::chrono::seconds held_for{};
  };

  std::vector<Run> runs;            // The readers' come first.
  std::vector<std::uint32_t> torn;  // In order. Also those whose dead writer nobody has noticed.
};

// Of `cells`, which are the locks from `first` on.
Census take_census(std::span<const ReaderRecord> records, std::span<const LockCell> cells,
                   std::uint32_t first, const Liveness& liveness);

// Of a whole segment, from a copy. `header` must be a checked one. What a truncated file lacks
// counts as unlocked.
Census take_census(int fd, const Header& header, const Liveness& liveness);

}  // namespace tensord::shm
