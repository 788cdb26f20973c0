// The daemon's side of shm/reuse.h. Each `fd` is a segment's file.
#pragma once

#include "server/catalog/records.h"
#include "shm/reuse.h"

namespace tensord::server {

// Whether an unnamed tensor in such a segment is worth keeping for its client.
bool may_be_reused(const SegmentRecord& segment);

// For a new segment of which that is true.
void allow_reuse(int fd);

// Whether its client keeps it with no tensor in it.
bool is_idle(int fd, const shm::Header& header);

// Returns whether it was idle, and so has lost its data for good. The file may still be mapped
// then, so it can be removed but not recycled.
bool free_if_idle(int fd, const shm::Header& header);

// The same for one that may_be_reused(), but if it has a tensor now, that is its last.
bool end_reuse(int fd, const shm::Header& header);

}  // namespace tensord::server
