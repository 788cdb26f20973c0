// Throwing tensord::Error.
#pragma once

#include <tensord/error.h>

#include <cerrno>
#include <string>
#include <string_view>

#include "core/text.h"

namespace tensord {

namespace internal {
[[noreturn, gnu::cold]] void throw_error(ErrorCode code, const std::string& message);
}  // namespace internal

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) {
  internal::throw_error(code, str_cat(parts...));
}

template <typename... Parts>
[[noreturn]] void fail_invalid(const Parts&... parts) {
  fail(ErrorCode::kInvalidArgument, parts...);
}

// The one translation of an errno value: "<what>: <cause>[; <the limit to raise>]".
Error os_error(int number, std::string_view what);

// For a system call that has just failed. The parts must not touch errno as they are evaluated.
template <typename... Parts>
[[noreturn, gnu::cold]] void fail_os(const Parts&... parts) {
  const int number = errno;
  throw os_error(number, str_cat(parts...));
}

// Runs `body`, and puts "<context>: " before the message of any Error that leaves it. The context
// is text, or a function that makes it.
template <typename Context, typename Body>
decltype(auto) with_context(const Context& context, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    if constexpr (std::is_invocable_v<Context>) {
      fail(error.code(), context(), ": ", error.what());
    } else {
      fail(error.code(), context, ": ", error.what());
    }
  }
}

}  // namespace tensord
