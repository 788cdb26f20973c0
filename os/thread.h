#pragma once

#include <pthread.h>

#include <optional>

namespace tensord {

// Starts a detached thread that blocks every signal but faults, so that the program's handlers run
// on its own threads. False if the system has none to give.
bool start_background_thread(void* (*main)(void*), void* argument) noexcept;

// The same, for a caller who will join it.
std::optional<pthread_t> start_joinable_thread(void* (*main)(void*), void* argument) noexcept;

}  // namespace tensord
