#include "os/random.h"

#include <sys/random.h>

#include "core/fail.h"

namespace tensord {

std::uint64_t random_u64() {
  std::uint64_t value = 0;
  while (getrandom(&value, sizeof value, 0) != sizeof value) {
    if (errno != EINTR) fail_os("cannot get random bytes");
  }
  return value;
}

}  // namespace tensord
