// The daemon's log. Only log.cc sees spdlog, whose templates take seconds to compile in each file.
#pragma once

#include <string>

#include "core/text.h"

namespace tensord::server {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

// To the standard error. If that is the journal, lines have a priority and no time.
void start_logging(const std::string& least_level);

void write_log_line(LogLevel level, const std::string& line);

// Thread-safe. The parts are those of str_cat().
template <typename... Parts>
void log_line(LogLevel level, const Parts&... parts) {
  write_log_line(level, str_cat(parts...));
}

}  // namespace tensord::server
