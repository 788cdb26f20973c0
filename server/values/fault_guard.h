// Surviving a client that truncates a segment which the daemon has mapped. POSIX objects cannot be
// sealed against that, and the next access is a SIGBUS, on whichever thread makes it.
#pragma once

#include <cstddef>
#include <span>

namespace tensord::server {

// While it lives, a SIGBUS in the range puts private zeros in place of what is missing, and the
// access goes on. Whoever used the range must ask has_faulted() before trusting the result. It must
// be destroyed before the range is unmapped.
class FaultGuard {
 public:
  explicit FaultGuard(std::span<std::byte> mapped);
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;
  ~FaultGuard();

  bool has_faulted() const noexcept;

  struct Record;

 private:
  Record* record_;
};

}  // namespace tensord::server
