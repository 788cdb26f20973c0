// Mapping segments: each once per process and kind of access, with no descriptor kept open.
#pragma once

#include <memory>
#include <optional>

#include "client/store/holds.h"

namespace tensord::v1 {
class Segment;
}  // namespace tensord::v1

namespace tensord::client {

// In a sparse slab, a lock's index limits the ticket to that tensor.
void encode(const shm::Segment& segment, v1::Segment& out,
            std::optional<std::uint32_t> lock_index = {});

// Null if the daemon has freed the segment since it described it. A tensor in it may be used only
// through what hold() then returns. Thread-safe.
std::shared_ptr<const shm::Segment> attach(DaemonLink& link, const v1::Segment& segment,
                                           MapMode access);

// The same for a delivery of shm/mailbox.h, which needs no call.
std::shared_ptr<const shm::Segment> attach_delivered(const shm::SegmentKey& key, Descriptors fds,
                                                     MapMode access);

// The same for a mapping that has become void.
std::shared_ptr<const shm::Segment> attach_again(DaemonLink& link, const shm::Segment& segment);

// Where a GPU's segment shows the byte that its read-only mapping shows at `address`. Any other
// address is returned as it is.
std::byte* address_in(const shm::Segment& segment, std::byte* address);

}  // namespace tensord::client
