#include "cli/deferred_stop.h"

#include <atomic>
#include <csignal>
#include <initializer_list>

namespace tensord::cli {
namespace {

using Handler = void (*)(int);

std::atomic<int> arrived{0};

void remember(int signal) { arrived = signal; }

// Of the signals that stop us gently, those that have the one handler get the other.
void replace_handler(Handler from, Handler to) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != from) continue;
    action.sa_handler = to;
    action.sa_flags = SA_RESTART;  // The library's waits have timeouts, and so wake all the same.
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace

DeferredStop::DeferredStop() noexcept { replace_handler(SIG_DFL, remember); }

DeferredStop::~DeferredStop() {
  replace_handler(remember, SIG_DFL);
  if (arrived != 0) std::raise(arrived);
}

int DeferredStop::signal() noexcept { return arrived; }

}  // namespace tensord::cli
