#pragma once

#include <chrono>

namespace tensord {

// How long to wait. Any std::chrono duration converts: zero or less does not wait, and a century
// or more waits for ever, as the default does.
class Timeout {
 public:
  constexpr Timeout() noexcept = default;

  template <typename Rep, typename Period>
  // NOLINTNEXTLINE(google-explicit-constructor): callers write 5s
  constexpr Timeout(std::chrono::duration<Rep, Period> duration) noexcept {
    constexpr double kCenturySeconds = 100 * 365.25 * 86400;
    const double seconds = std::chrono::duration<double>(duration).count();
    if (seconds <= 0) {
      duration_ = {};
    } else if (seconds < kCenturySeconds) {
      duration_ = std::chrono::ceil<std::chrono::nanoseconds>(duration);
    }
  }

  constexpr bool is_forever() const noexcept { return duration_ == kNever; }
  constexpr std::chrono::nanoseconds duration() const noexcept { return duration_; }

 private:
  static constexpr std::chrono::nanoseconds kNever = std::chrono::nanoseconds::max();
  std::chrono::nanoseconds duration_ = kNever;
};

inline constexpr Timeout kForever{};
inline constexpr Timeout kNoWait{std::chrono::seconds(0)};

}  // namespace tensord
