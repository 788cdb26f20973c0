// Running a daemon with tests/support/crash_hook.cc.
#pragma once

#include "tests/support/daemon.h"

namespace tensord::test {

using Variables = std::vector<std::pair<const char*, std::string>>;

// For a new process.
inline void set_variables(const Variables& variables) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it has one thread
  for (const auto& [name, value] : variables) setenv(name, value.c_str(), 1);
}

inline void start_hooked(Daemon& daemon, Variables variables, bool wait = true) {
  variables.emplace_back("LD_PRELOAD", program("../lib/libcrash_hook.so"));
  variables.emplace_back("ASAN_OPTIONS", "verify_asan_link_order=0");
  daemon.kill();
  daemon.launch([&] { set_variables(variables); });
  if (wait) daemon.await();
}

inline std::string point_in(const std::string& log) {
  constexpr std::string_view kMark = "crashed where ";
  const std::size_t start = log.find(kMark);
  return start == std::string::npos
             ? log
             : log.substr(start + kMark.size(), log.find('\n', start) - start - kMark.size());
}

}  // namespace tensord::test
