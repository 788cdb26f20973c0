// How much memory the daemon may hand out.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

namespace tensord::server {

struct MachineLimits {
  std::uint64_t tmpfs_bytes = 0;
  std::uint64_t memory_bytes = 0;  // The least of RAM and the limits of our cgroup and its parents.
};

// Reads /proc and /sys under `root`.
MachineLimits read_machine_limits(const std::string& root = "");

// By default three quarters of the tighter limit. A requested budget is lowered if it would let
// the daemon be killed or stalled for memory, since the pages that it allocates are charged to it.
std::uint64_t choose_budget(std::optional<std::uint64_t> requested, const MachineLimits& limits);

// How many more bytes can be allocated, by any program, until only a tenth is left of the tmpfs, of
// RAM, or of a limit of our cgroup or its parents. It is negative beyond that point.
std::int64_t read_slack(const std::string& root = "");

struct TmpfsUsage {
  std::uint64_t used_bytes = 0;
  std::uint64_t free_bytes = 0;
};

TmpfsUsage read_tmpfs_usage();

// The bytes of host memory that have been handed out. Thread-safe.
class Budget {
 public:
  explicit Budget(std::uint64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  std::uint64_t limit_bytes() const noexcept { return limit_bytes_; }

  struct Shortage {
    std::string text;  // What is needed and what is free.
    bool is_of_tmpfs;
  };

  // Unless the limit or the tmpfs has no room.
  std::optional<Shortage> try_charge(std::uint64_t bytes);

  // How much must be freed before that many can be charged.
  std::uint64_t missing_for(std::uint64_t bytes) const;

  void charge(std::uint64_t bytes) noexcept { charged_ += bytes; }  // For memory that exists.
  void refund(std::uint64_t bytes) noexcept { charged_ -= bytes; }

 private:
  const std::uint64_t limit_bytes_;
  std::atomic<std::uint64_t> charged_{0};
};

}  // namespace tensord::server
