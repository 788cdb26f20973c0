// Settings of the whole process.
#pragma once

#include <tensord/export.h>
#include <tensord/timeout.h>

#include <string_view>

namespace tensord {

// The library's release, such as "0.1.0".
TENSORD_API std::string_view version() noexcept;

// How many threads a large op uses. By default $TENSORD_NUM_THREADS, else the number of CPUs that
// the process may run on, up to 8.
TENSORD_API int get_num_threads() noexcept;
TENSORD_API void set_num_threads(int count);

// How long code that holds a lock waits for one that comes earlier in the global order, before
// it suspects a deadlock and throws Timeout. 10 seconds by default.
TENSORD_API void set_nested_lock_timeout(Timeout timeout) noexcept;

}  // namespace tensord
