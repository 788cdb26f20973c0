// An amount of something, such as calls or bytes, of which each running call has a share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <set>

#include "os/deadline.h"
#include "server/host/mutex.h"

namespace tensord::server {

// Thread-safe.
class Quota {
 public:
  // If the largest share is exempt, only the others must fit the limit. One of any size then has
  // its turn, and can always grow, so shares that grow step by step cannot deadlock. Large ones
  // leave an eighth of the limit to small ones, which would otherwise wait for as long as they
  // last.
  enum class Largest { kCounts, kIsExempt };

  // It starts at 0. The quota must outlive it.
  class Share {
   public:
    explicit Share(Quota& quota) noexcept : quota_(quota) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { resize(0); }

    // False, and no change, if there is no room for that long. A smaller share always has room.
    bool resize(std::uint64_t amount, Clock::duration wait = {});

    std::uint64_t amount() const noexcept { return amount_; }
    Quota& quota() const noexcept { return quota_; }

   private:
    Quota& quota_;
    std::atomic<std::uint64_t> amount_{0};
  };

  explicit Quota(std::uint64_t limit, Largest largest = Largest::kCounts)
      : limit_(limit), largest_(largest) {}

  std::uint64_t limit() const noexcept { return limit_; }

  // When a share last changed, or was said to be about to.
  Clock::time_point changed_at() const noexcept { return changed_at_; }
  void expect_change() noexcept { changed_at_ = Clock::now(); }

 private:
  bool has_room(std::uint64_t from, std::uint64_t to) const TENSORD_REQUIRES(mutex_);

  const std::uint64_t limit_;
  const Largest largest_;
  std::atomic<Clock::time_point> changed_at_{};

  Mutex mutex_;
  std::condition_variable has_shrunk_;
  std::uint64_t total_ TENSORD_GUARDED_BY(mutex_) = 0;
  std::multiset<std::uint64_t> amounts_ TENSORD_GUARDED_BY(mutex_);  // Those that are not 0.
};

}  // namespace tensord::server
