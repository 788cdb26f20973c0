// The files of freed segments, kept because reusing pages is many times faster than getting new
// ones.
//
// Every file is kept briefly. A name that has been rebound is likely to be rebound again, so it may
// then keep one file of about its size for much longer, as its spare. It need not be a file that
// the name had, and any allocation may take it. So names of one size that are published in turn
// share a single spare.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>

#include "os/deadline.h"
#include "server/host/mutex.h"
#include "shm/format.h"

namespace tensord::server {

// Thread-safe. It only keeps the list: whoever takes a file must reuse or remove it.
class WarmPool {
 public:
  static constexpr Clock::duration kBriefTime = std::chrono::seconds(2);
  static constexpr Clock::duration kSpareTime = std::chrono::minutes(30);

  struct File {
    shm::SegmentId id;
    std::uint64_t bytes;
  };

  void add(const File& file, Clock::time_point now);

  // Lets the name keep a spare of about that size, for kSpareTime from now.
  void allow_spare(const std::string& name, std::uint64_t bytes, Clock::time_point now);

  // Undoes that. Returns whether the name had a spare, which has then expired.
  bool disallow_spare(const std::string& name);

  // The one nearest in size, if that is within an eighth.
  std::optional<File> take_fitting(std::uint64_t bytes);

  // One whose time is up, and that no name can use as its spare.
  std::optional<File> take_expired(Clock::time_point now);

  // The oldest that is no spare, or else the spare of the name that has been idle longest.
  std::optional<File> take_least_wanted();

  Clock::time_point next_expiry();
  std::uint64_t bytes();
  bool has_spares();

 private:
  struct Brief {
    File file;
    Clock::time_point expiry;
  };

  struct Allowance {
    std::uint64_t bytes = 0;
    Clock::time_point expiry;
    std::optional<File> spare;
  };

  bool expire_spare(Allowance& allowance) TENSORD_REQUIRES(mutex_);

  Mutex mutex_;
  std::list<Brief> brief_ TENSORD_GUARDED_BY(mutex_);  // The first to expire comes first.
  std::map<std::string, Allowance> allowances_ TENSORD_GUARDED_BY(mutex_);
};

}  // namespace tensord::server
