// Who holds the locks of the named tensors, and which are torn. It waits for no lock.
#pragma once

#include "server/state.h"
#include "shm/lock/census.h"

namespace tensord::server {

struct LockSurvey {
  struct Held {
    std::string name;
    std::string key;  // For a bundle: the first member that is held.
    std::uint64_t storage_count = 0;
    shm::Census::Run run;  // The first of the holder's.
  };

  // In the order of the names, and cut short. The counts are not.
  std::vector<Held> locks;
  std::vector<std::string> torn;
  std::uint64_t lock_count = 0;
  std::uint64_t torn_count = 0;
};

// Of the names with the prefix, or of exactly NAME:KEY.
LockSurvey survey_locks(ServerState& store, std::string_view prefix, std::size_t most_listed);

}  // namespace tensord::server
