// This process's side of shm/holds.h: saying which tensors of a sparse slab it holds.
#pragma once

#include <memory>

#include "client/rpc/daemon_link.h"
#include "core/contents.h"
#include "shm/segment.h"

namespace tensord::client {

// `fd` is the description that the segment was mapped from.
std::shared_ptr<const shm::Segment> track_holds(shm::Segment segment, int fd);

// Whether a result of track_holds() can stay mapped without keeping any tensor.
bool keeps_only_what_is_held(const shm::Segment& segment);

// `segment` comes from track_holds(). The result points to the same, unless that is void, and the
// tensor with that lock keeps its values for as long as a copy of the result lives, here or in a
// forked child. It is null if the daemon has freed the tensor already. Thread-safe.
std::shared_ptr<const shm::Segment> hold(DaemonLink& link,
                                         const std::shared_ptr<const shm::Segment>& segment,
                                         std::uint32_t lock_index);

// The same for a tensor's contents. Other kinds have whole segments.
std::shared_ptr<const shm::Segment> hold(DaemonLink& link,
                                         const std::shared_ptr<const shm::Segment>& segment,
                                         const Contents& contents);

}  // namespace tensord::client
