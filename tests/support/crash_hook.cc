// What os/crash_point.h calls. With TENSORD_TEST_CRASH_AT=N, the process is killed at the Nth
// point that it reaches. With TENSORD_TEST_WAIT_AT=NAME, a call that reaches that point waits there
// for as long as the file $TENSORD_TEST_WAIT_FILE exists. Both say where on the standard error.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

extern "C" [[gnu::visibility("default")]] void tensord_crash_point(const char* name) {
  static constinit std::atomic<long> reached{0};
  const char* const crash_at = secure_getenv("TENSORD_TEST_CRASH_AT");
  if (crash_at != nullptr && ++reached == std::atol(crash_at)) {
    std::fprintf(stderr, "crashed where %s\n", name);
    kill(getpid(), SIGKILL);
    pause();
  }
  const char* const wait_at = secure_getenv("TENSORD_TEST_WAIT_AT");
  if (wait_at == nullptr || std::strcmp(wait_at, name) != 0) return;
  std::fprintf(stderr, "waiting where %s\n", name);
  while (access(secure_getenv("TENSORD_TEST_WAIT_FILE"), F_OK) == 0) usleep(1000);
}
