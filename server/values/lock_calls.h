// What the calls on locks and versions do, whatever their messages look like.
#pragma once

#include "server/values/call.h"
#include "server/values/held_locks.h"

namespace tensord::server {

// Takes the locks, passes on their token, and returns once unlock() has released them. If it
// throws instead, they are revoked.
void hold_locks(const CallContext& call, HeldLock::Request request,
                const std::function<void(const std::string&, const HeldLock&)>& grant);

Versions unlock(const CallContext& call, const std::string& token);

// Without `newer_than` it returns at once.
std::uint64_t await_version(const CallContext& call, const std::string& address,
                            std::optional<std::uint64_t> newer_than);

}  // namespace tensord::server
