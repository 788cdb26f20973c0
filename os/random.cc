#include "os/random.h"

#include <sys/random.h>

#include "core/fail.h"
#include "os/fork.h"

namespace tensord {

std::uint64_t random_u64() {
  std::uint64_t value = 0;
  while (getrandom(&value, sizeof value, 0) != sizeof value) {
    if (errno != EINTR) fail_os("cannot get random bytes");
  }
  return value;
}

std::uint64_t random_seed() {
  // Each thread of each process counts from a random start.
  thread_local constinit std::uint64_t next = 0;
  thread_local constinit std::uint32_t generation = 0;
  if (generation != fork_generation()) {
    next = random_u64();
    generation = fork_generation();
  }
  return next++;
}

}  // namespace tensord
