#include "os/thread.h"

#include <csignal>
#include <initializer_list>

namespace tensord {

std::optional<pthread_t> start_joinable_thread(void* (*main)(void*), void* argument) noexcept {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGBUS, SIGSEGV, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, main, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return started ? std::optional(thread) : std::nullopt;
}

bool start_background_thread(void* (*main)(void*), void* argument) noexcept {
  const std::optional<pthread_t> thread = start_joinable_thread(main, argument);
  if (thread) pthread_detach(*thread);
  return thread.has_value();
}

}  // namespace tensord
