// How the daemon shares out its limit on descriptors.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstddef>

namespace tensord::server {

// What is left over serves the daemon's own work.
struct DescriptorShares {
  std::size_t connections;
  std::size_t kept_files;
  std::size_t mailboxes;  // Each takes two.
};

inline DescriptorShares descriptor_shares() noexcept {
  constexpr rlim_t kKeptBack = 512;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const std::size_t spare = limit.rlim_cur - std::min(limit.rlim_cur / 2, kKeptBack);
  const std::size_t mailboxes = spare / 64;
  return {spare - spare / 4 - 2 * mailboxes, spare / 4, mailboxes};
}

}  // namespace tensord::server
