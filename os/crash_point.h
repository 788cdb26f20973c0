// Places between the steps of a change, where tests kill the process.
#pragma once

// Only the tests define this, by preloading it. So they run the very programs that users get.
extern "C" [[gnu::weak, gnu::visibility("default")]] void tensord_crash_point(const char* name);

namespace tensord {

inline void crash_point(const char* name) {
  if (tensord_crash_point != nullptr) tensord_crash_point(name);
}

}  // namespace tensord
