// Sending values as they are at one moment, at whatever pace the client takes them.
//
// They go straight from shared memory, under their read locks, while another thread does the
// sending. If a writer comes, the rest is copied aside and the locks are released, so a slow client
// holds nobody up and a fast one costs no memory.
#pragma once

#include "server/values/data_call.h"

namespace tensord::server {

// Passes on the views' elements, in row-major order and in at least one piece of at most 2 MiB.
// `data` holds their locks, and has released them on return.
void stream_values(DataCall& data, std::span<const ops::View> views,
                   const std::function<void(std::string)>& send);

}  // namespace tensord::server
