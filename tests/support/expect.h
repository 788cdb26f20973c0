// Assertions about errors and about conditions that take time.
#pragma once

#include <gtest/gtest.h>
#include <tensord/error.h>

#include <chrono>
#include <functional>
#include <string_view>

namespace tensord::test {

testing::AssertionResult throws(const std::function<void()>& action, ErrorCode code,
                                std::string_view text);

// Polls until the condition holds. The limit is only there to end a test that has failed.
bool eventually(const std::function<bool()>& condition);

}  // namespace tensord::test

// The statement throws a tensord::Error with that code, whose message contains the text.
#define EXPECT_ERROR(code, text, ...) \
  EXPECT_TRUE(                        \
      ::tensord::test::throws([&] { (void)(__VA_ARGS__); }, ::tensord::ErrorCode::code, text))
