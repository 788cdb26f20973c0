// The threads that share large ops.
#pragma once

#include <cstdint>
#include <functional>

namespace tensord::ops {

// How many threads an op may use, the caller's included. By default $TENSORD_NUM_THREADS, else the
// number of CPUs that this process may run on, up to 8: memory is the limit well before that.
int num_threads() noexcept;
void set_num_threads(int count);

// Calls task(i) once for each i in [0, count), on any thread, and returns when all have finished.
// Tasks must not throw. Threads start on first use, and afresh in a forked child. If they are busy
// with another caller's work, or cannot be started, the caller does everything itself.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& task) noexcept;

}  // namespace tensord::ops
