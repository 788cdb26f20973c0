// What the daemon tells systemd. Without systemd, these do nothing.
#pragma once

#include <tensord/timeout.h>

#include <string>

namespace tensord::server {

void notify_ready(const std::string& status);
void notify_stopping();

// How often to feed the watchdog: never, if there is none.
Timeout watchdog_interval();
void feed_watchdog();

}  // namespace tensord::server
