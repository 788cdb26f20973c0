#include "os/fork_gate.h"

#include <pthread.h>

namespace tensord {
namespace {

// fork() is its one writer, and goes before later readers so that busy threads cannot starve it.
constexpr pthread_rwlock_t kOpenGate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
constinit pthread_rwlock_t gate = kOpenGate;

[[gnu::constructor]] void register_gate() {
  pthread_atfork([] { pthread_rwlock_wrlock(&gate); }, [] { pthread_rwlock_unlock(&gate); },
                 [] { gate = kOpenGate; });
}

}  // namespace

void ForkGate::lock() const noexcept { pthread_rwlock_rdlock(&gate); }
void ForkGate::unlock() const noexcept { pthread_rwlock_unlock(&gate); }

}  // namespace tensord
