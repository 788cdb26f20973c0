// What the daemon tells systemd. Without systemd, only the log does anything.
#pragma once

#include <tensord/timeout.h>

#include <string>

namespace tensord::server {

// To the standard error. If that is the journal, lines have a priority and no time.
void start_logging(const std::string& level);

void notify_ready(const std::string& status);
void notify_stopping();

// How often to feed the watchdog: never, if there is none.
Timeout watchdog_interval();
void feed_watchdog();

}  // namespace tensord::server
