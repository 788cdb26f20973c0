// Ending a store so that its clients know. To them a purge is the deletion of every name: what they
// hold becomes stale, and the next store on the socket has higher versions.
#pragma once

#include "server/catalog/records.h"
#include "server/host/instance.h"

namespace tensord::server {

// Once the catalog is closed. A temporary store has no successor, so its channels stay open and it
// leaves no note.
void purge_store(const Instance& instance, bool is_temporary);

// Starts an empty store's revisions and versions where the note of the last purge says, if any.
void continue_after_purge(const Instance& instance, Snapshot& snapshot);

}  // namespace tensord::server
