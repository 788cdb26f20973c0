#pragma once

namespace tensord {

// Starts a detached thread that blocks every signal but faults, so that the program's handlers run
// on its own threads. False if the system has none to give.
bool start_background_thread(void* (*main)(void*), void* argument) noexcept;

}  // namespace tensord
