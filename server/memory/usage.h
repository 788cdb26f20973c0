// Where the memory is.
#pragma once

#include <tensord/status.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tensord::server {

// As in tensord::Status.
struct Usage {
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;
  std::uint64_t unnamed_bytes = 0;
  std::uint64_t deleted_bytes = 0;
  std::uint64_t pinned_bytes = 0;
  std::uint64_t stranded_bytes = 0;
  std::uint64_t earlier_bytes = 0;
  std::uint64_t pooled_bytes = 0;
  std::uint64_t description_bytes = 0;
  std::uint64_t segment_count = 0;
  std::uint64_t daemon_bytes = 0;
  std::uint64_t catalog_bytes = 0;
  std::uint64_t shm_free_bytes = 0;
  std::uint64_t shm_others_bytes = 0;
};

// Adds what is not in segments: the daemon, the files in its `state_folder`, and the rest of the
// tmpfs.
void measure_machine(const std::string& state_folder, Usage& usage);

// The evictable bundles that a shortage has left, and who holds them, largest first.
struct Evictable {
  std::uint64_t bytes = 0;
  std::vector<Holder> holders;
};

// For OutOfMemory: who has the memory, and what to do about it. `holders` are those of what has no
// name, largest first.
std::string explain_shortage(const Usage& usage, const std::vector<Holder>& holders,
                             const Evictable& evictable, bool is_of_tmpfs);

}  // namespace tensord::server
