#include "tests/support/expect.h"

#include <thread>

namespace tensord::test {

testing::AssertionResult throws(const std::function<void()>& action, ErrorCode code,
                                std::string_view text) {
  try {
    action();
    return testing::AssertionFailure() << "nothing was thrown";
  } catch (const Error& error) {
    if (error.code() == code &&
        std::string_view(error.what()).find(text) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure()
           << "threw " << to_string(error.code()) << ": " << error.what();
  }
}

bool eventually(const std::function<bool()>& condition) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > limit) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace tensord::test
