// A descriptor of each segment's file, so that the daemon goes on serving one that is removed from
// /dev/shm. logind removes all of a user's files there at the last logout.
//
// Linux cannot give a removed file a name again. So one is put back as a copy, and only while
// nothing else has it open or mapped, since that would go on using the original.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "os/file.h"
#include "server/host/mutex.h"

namespace tensord::server {

// Thread-safe.
class KeptFiles {
 public:
  using Id = std::uint64_t;

  // `fd` must be open for writing, and hold no lock. Does nothing once the descriptors' share is
  // used up.
  void keep(Id id, int fd);
  void forget(Id id) noexcept;
  bool has(Id id) noexcept;

  // The kept description itself, or null. put_back() does not see its use, so change no byte by it.
  std::shared_ptr<const Fd> borrow(Id id);

  // A fresh description, which holds all of a sparse slab. Empty if the file is not kept.
  Fd reopen(Id id);

  // Those that have lost their name.
  std::vector<Id> removed();

  // Has `copy` fill an empty file, which then gets the path and takes the original's place. False,
  // with nothing changed, if the original is in use, or comes into use meanwhile. If it has other
  // descriptions, `shut_out` is given it, and says whether those can no longer use it.
  bool put_back(Id id, const std::string& path, const std::function<bool(int)>& shut_out,
                const std::function<void(int from, int to)>& copy);

 private:
  struct Kept {
    Fd file;
    std::uint64_t times_reopened = 0;  // Under the mutex.
  };

  std::shared_ptr<Kept> find(Id id) TENSORD_REQUIRES(mutex_);

  Mutex mutex_;
  std::unordered_map<Id, std::shared_ptr<Kept>> files_ TENSORD_GUARDED_BY(mutex_);
  bool has_warned_ TENSORD_GUARDED_BY(mutex_) = false;
};

}  // namespace tensord::server
