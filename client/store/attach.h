// Mapping segments: each once per process and kind of access, with no descriptor kept open.
#pragma once

#include <memory>

#include "client/rpc/daemon_link.h"
#include "shm/segment.h"

namespace tensord::v1 {
class Segment;
}  // namespace tensord::v1

namespace tensord::client {

void encode(const shm::Segment& segment, v1::Segment& out);

// Null if the daemon has freed the segment since it described it. Thread-safe.
std::shared_ptr<const shm::Segment> attach(DaemonLink& link, const v1::Segment& segment,
                                           MapMode access);

}  // namespace tensord::client
