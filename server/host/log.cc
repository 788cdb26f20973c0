#include "server/host/log.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <syslog.h>
#include <unistd.h>

#include "os/file.h"

namespace tensord::server {
namespace {

// Children inherit the variable, so it counts only if it names our own stream.
bool logs_to_journal() {
  const char* const stream = secure_getenv("JOURNAL_STREAM");
  struct stat status {};
  return stream != nullptr && fstat(STDERR_FILENO, &status) == 0 &&
         stream == str_cat(status.st_dev, ":", status.st_ino);
}

class Priority final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    constexpr std::array kPriorities = {LOG_DEBUG,   LOG_DEBUG, LOG_INFO,
                                        LOG_WARNING, LOG_ERR,   LOG_CRIT};
    out.push_back(static_cast<char>('0' + kPriorities.at(message.level)));
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<Priority>();
  }
};

}  // namespace

void start_logging(const std::string& least_level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("tensord"));
  spdlog::set_level(spdlog::level::from_str(least_level));
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<Priority>('*').set_pattern(logs_to_journal() ? "<%*>%v"
                                                                   : "%Y-%m-%d %H:%M:%S.%e %l: %v");
  spdlog::set_formatter(std::move(formatter));
}

void write_log_line(LogLevel level, const std::string& line) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  spdlog::default_logger_raw()->log(kLevels.at(static_cast<std::size_t>(level)),
                                    spdlog::string_view_t(line));
}

}  // namespace tensord::server
