// Open-file-description (OFD) locks on single bytes. The kernel drops one when the last descriptor
// and the last mapping of its description are gone, which makes it proof of life and of use.
#pragma once

#include <cstdint>
#include <vector>

namespace tensord {

enum class Sharing { kShared, kExclusive };

// False if another description's lock is in the way.
bool try_lock_byte(int fd, std::uint64_t offset, Sharing sharing);

void unlock_byte(int fd, std::uint64_t offset) noexcept;

// Whether another description locks the byte. If the kernel cannot say, the answer is yes.
bool is_byte_locked(int fd, std::uint64_t offset) noexcept;

// The bytes from `begin` to `end` that others lock, if no two of them are neighbours.
std::vector<std::uint64_t> locked_bytes(int fd, std::uint64_t begin, std::uint64_t end);

}  // namespace tensord
