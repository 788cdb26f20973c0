#include "os/deadline.h"

#include <tensord/interrupt.h>

#include <exception>
#include <utility>

namespace tensord {
namespace {

[[gnu::tls_model("initial-exec")]] thread_local constinit Interrupter* interrupter = nullptr;

}  // namespace

Interrupter::Interrupter() noexcept : outer_(std::exchange(interrupter, this)) {}

Interrupter::~Interrupter() { interrupter = outer_; }

bool is_interrupted() noexcept {
  // Set aside meanwhile, since it may use the library itself.
  Interrupter* const current = std::exchange(interrupter, nullptr);
  const bool stop = current != nullptr && current->should_stop();
  if (stop) current->has_stopped_ = true;
  interrupter = current;
  return stop;
}

int interruptions_in_flight() noexcept {
  return interrupter != nullptr && interrupter->has_stopped_ ? std::uncaught_exceptions() : 0;
}

}  // namespace tensord
