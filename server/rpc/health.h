// The calls of grpc.health.v1.Health. gRPC's own service for them starts threads that take turns
// with ours at reading every socket, which adds a hand-over between threads to most calls.
#pragma once

#include "server/rpc/message_stream.h"
#include "server/values/call.h"

namespace tensord::server {

void check_health(const CallContext& call, MessageStream& stream);
void watch_health(const CallContext& call, MessageStream& stream);

}  // namespace tensord::server
